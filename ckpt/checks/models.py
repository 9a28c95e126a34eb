"""What a whole model's headers and config show."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator

from ckpt import wording
from ckpt.adapters import adapter
from ckpt.checks import layer_stacks
from ckpt.checks.finding import Finding, finding, from_error
from ckpt.checks.subject import Subject
from ckpt.formats import filenames, jsonfile
from ckpt.formats.jsonfile import Json
from ckpt.formats.tensor import LazyTensor, Tensors
from ckpt.model import modelconfig, parameter_map, tokenizer

_MATRIX = re.compile(
    r"(?:\b[qkvo]_proj|(?:gate|up|down)_proj|embed_tokens|lm_head|c_attn|fc[12]|query|dense)\.weight$"
)
_QUANTIZED_PARTS = re.compile(
    r"qweight|qzeros|absmax|quant_state|SCB|weight_scale|_packed|_blocks$|proj_scales$|g_idx$|W_q"
)
_WITH_CODE = (
    filenames.CONFIG,
    tokenizer.CONFIG,
    "preprocessor_config.json",
    "processor_config.json",
)
_UNTIED_UNLESS_SAID = ("llama", "mistral", "qwen2", "qwen3", "phi3")


def is_quantized(tensors: Tensors) -> bool:
    return any(_is_quantized_part(name, tensor) for name, tensor in tensors.items())


def quantized_parts(tensors: Tensors) -> list[str]:
    """The traces of quantization that are left in a model which is meant to be plain now."""
    return [
        name
        for name, tensor in tensors.items()
        if _is_quantized_part(name, tensor)
        or (tensor.dtype.bits <= 8 and "float" in tensor.dtype.name)
    ]


def _is_quantized_part(name: str, tensor: LazyTensor) -> bool:
    is_packed = name.endswith("weight") and not tensor.dtype.is_plain_float
    return is_packed or bool(_QUANTIZED_PARTS.search(name))


def is_uniform(config: Json) -> bool:
    """Whether it is a well-known decoder with layers all alike, so that names show any gap."""
    known = config.get("model_type") in parameter_map.PLAIN_MODEL_TYPES and "auto_map" not in config
    return known and (modelconfig.architecture(config) or "").endswith("ForCausalLM")


def shapes(subject: Subject) -> Iterator[Finding]:
    tensors = subject.checkpoint.tensors
    parameters = {name: t for name, t in tensors.items() if name.endswith(("weight", "bias"))}
    if zero_size_tensors := [name for name, tensor in parameters.items() if tensor.shape == (0,)]:
        yield from_error(adapter.zero_size_tensors(subject.name, zero_size_tensors))
    flat = [
        name
        for name, tensor in tensors.items()
        if len(tensor.shape) == 1 and tensor.elements and tensor.dtype.is_plain_float
        if _MATRIX.search(name) or name.endswith("flat_param")
    ]
    if flat:
        yield finding(
            "tensor-flattened",
            f"{wording.count(len(flat), 'matrix', 'matrices')} in {subject.name} have one "
            f"dimension, such as {flat[0]}: they are FSDP's flat slices. Loading fails with a "
            "size mismatch.",
            "Save it again with FSDP's FULL_STATE_DICT, or use the run's sharded checkpoint.",
        )


def completeness(subject: Subject) -> Iterator[Finding]:
    config, tensors = subject.checkpoint.config, subject.model_tensors
    if config is None:
        if subject.checkpoint.kind == "model":
            yield finding(
                "companion-missing",
                f"{subject.name} has no config.json, so transformers cannot build the model.",
                "Copy config.json from the model that the run started from.",
            )
    elif tensors and all("prefix_encoder" in name for name in tensors):
        yield finding(
            "model-partial",
            f"{subject.name} has a whole model's config and only the prefix encoder of P-tuning. "
            "A loader would fill in the rest at random. A prefix cannot be merged.",
            f"Load the base ({config.get('_name_or_path') or 'see the run'}) and give this folder "
            "as --ptuning_checkpoint.",
        )
    elif tensors and _is_far_too_small(config, tensors):
        yield partial(subject, f"only {wording.some(tensors)}")
    elif not is_quantized(tensors):  # whose gaps show once it is decoded
        yield from gaps(subject, tensors)


def gaps(subject: Subject, tensors: Tensors) -> Iterator[Finding]:
    """Report the plain tensors that the names of the others show to be missing."""
    config = subject.checkpoint.config or {}
    if is_uniform(config) and "model.layers" in layer_stacks.stacks(tensors):
        if absent := absent_by_name(config, tensors):
            yield missing(subject, absent)
    elif "auto_map" in config:
        inner = [
            name
            for name in layer_stacks.missing_from_one_layer(tensors)
            if _is_between_layers(name, tensors)
        ]
        if inner:
            yield missing(subject, inner)


def missing(subject: Subject, absent: list[str]) -> Finding:
    if len(absent) > len(subject.model_tensors):
        return partial(subject, f"lacks {wording.some(absent)}")
    return finding(
        "tensor-missing",
        f"{subject.name} lacks {wording.some(absent)}. A loader would fill that in at random.",
        "Copy the model again, or use another checkpoint of the run.",
    )


def partial(subject: Subject, evidence: str) -> Finding:
    return finding(
        "model-partial",
        f"{subject.name} has a whole model's config and a small part of its weights ({evidence}). "
        "A loader would fill in the rest at random.",
        "Load the model that the run started from, and these weights on top with strict=False.",
    )


def quantization(subject: Subject) -> Iterator[Finding]:
    method = modelconfig.quantization(subject.checkpoint.config or {})
    if method and not is_quantized(subject.checkpoint.tensors):
        yield finding(
            "quant-config-stale",
            f"The config of {subject.name} says that it is quantized ({method}), and its weights "
            "are plain floats. Loaders would fail, or quantize it unasked.",
            "Remove quantization_config from config.json.",
        )


def remote_code(subject: Subject) -> Iterator[Finding]:
    if absent := absent_code(subject):
        yield finding(
            "remote-code-missing",
            f"The auto_map of {subject.name} names {wording.some(absent)}, which is not in the "
            "folder. Loading with trust_remote_code fails.",
            "Copy the .py files from the model that the run started from.",
        )


def absent_code(subject: Subject) -> list[str]:
    folder, modules = subject.checkpoint.folder, set()
    for name in _WITH_CODE:
        named = (jsonfile.read_optional(folder / name) or {}).get("auto_map")
        for entry in named.values() if isinstance(named, dict) else [named]:
            for reference in entry if isinstance(entry, list) else [entry]:
                if isinstance(reference, str) and "--" not in reference:  # or it is on the Hub
                    modules.add(reference.rpartition(".")[0] + ".py")
    return sorted(modules - {file.name for file in folder.glob("*.py")})


def embedding_rows(subject: Subject) -> int | None:
    tensors = subject.model_tensors
    embeddings = parameter_map.input_embeddings(
        {name: tensor.shape for name, tensor in tensors.items()}
    )
    if "shared.weight" in tensors:
        embeddings = ["shared.weight"]
    return tensors[embeddings[0]].shape[0] if len(embeddings) == 1 else None


def vocabulary_size(subject: Subject) -> Iterator[Finding]:
    config, rows = subject.checkpoint.config or {}, embedding_rows(subject)
    stated = modelconfig.vocabulary_size(config)
    # A few architectures keep extra rows by design, so only well-known ones are held to equality.
    if rows and stated and (stated > rows or (stated < rows and is_uniform(config))):
        yield finding(
            "vocab-mismatch",
            f"The config of {subject.name} has a vocabulary of {stated:,}, and the embedding has "
            f"{rows:,} rows. Loading fails with a size mismatch.",
            f"Set vocab_size to {rows} in config.json.",
        )


def _is_far_too_small(config: Json, tensors: Tensors) -> bool:
    width = modelconfig.lookup(config, "hidden_size", "d_model", "n_embd")
    depth = modelconfig.lookup(config, "num_hidden_layers", "num_layers", "n_layer")
    if (
        type(width) is not int
        or type(depth) is not int
        or any(t.elements == 0 for t in tensors.values())
    ):
        return False
    # Every layer has several matrices of this size. Shared layers and packing still leave one.
    held = sum(t.elements * (16 if t.dtype.code == "I32" else 1) for t in tensors.values())
    return 2 * held < depth * width * width + 2 * (
        width * (modelconfig.vocabulary_size(config) or 0)
        if not layer_stacks.stacks(tensors)
        else 0
    )


def absent_by_name(config: Json, tensors: Collection[str]) -> list[str]:
    """The tensors that the model lacks, as far as names alone can tell."""
    stack, depth = layer_stacks.stacks(tensors)["model.layers"], config.get("num_hidden_layers")
    if not is_uniform(config) or type(depth) is not int or depth > 10_000:
        return []
    each = set().union(*(names for number, names in stack.items() if number < depth))
    for part in ("self_attn.", "mlp."):  # which a run may have frozen in every layer
        if not any(name.startswith(part) for name in each):
            each.add(f"{part}*.weight")
    needed = [f"model.layers.{n}.{name}" for n in range(depth) for name in sorted(each)]
    needed = [name for name in needed if name.endswith(("weight", "bias"))]
    tied = config.get("tie_word_embeddings", config["model_type"] not in _UNTIED_UNLESS_SAID)
    ends = ["model.embed_tokens.weight", "lm_head.weight"]
    if not tied or not any(name in tensors for name in ends):
        needed += ends[: 1 if tied else 2]
    if config["model_type"] not in (
        "phi",
        "olmo",
    ):  # whose last norm has another name, or no weight
        needed.append("model.norm.weight")
    return [name for name in needed if name not in tensors]


def _is_between_layers(name: str, tensors: Tensors) -> bool:
    """Whether it is in an inner layer. First and last layers often differ by design."""

    def shifted(step: int) -> str:
        return re.sub(r"\.([0-9]+)\.", lambda number: f".{int(number[1]) + step}.", name, count=1)

    return shifted(-1) in tensors and shifted(1) in tensors
