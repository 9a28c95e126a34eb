"""What llama.cpp asks of an adapter."""

from __future__ import annotations

import math

from ckpt.checks.serving import common, rules
from ckpt.checks.serving.adapter_traits import AdapterTraits
from ckpt.checks.serving.common import MERGE
from ckpt.checks.serving.llama_cpp import models
from ckpt.checks.serving.llama_cpp.models import (
    BASE_SOURCE,
    DROP_HEAD,
    GEMMA_SOURCE,
    gguf_name,
    text_architecture,
)
from ckpt.checks.serving.model_traits import TOWER
from ckpt.checks.serving.rules import Chosen, Flag, Rule
from ckpt.model import modelconfig, parameter_map

_LORA = "convert_lora_to_gguf.py"
_RUNTIME = "src/llama-adapter.cpp"


def _is_norm(name: str) -> bool:
    return "_layernorm" in name or ".norm" in name


def _dropped_head(adapter: AdapterTraits) -> list[str]:
    """List what it trained of a head that the converter leaves out, by LoRA or whole."""
    if text_architecture(adapter.base) not in DROP_HEAD:
        return []
    return adapter.head_lora + list(filter(parameter_map.is_head, adapter.whole_tensors))


def _whole_text_tensors(adapter: AdapterTraits) -> list[str]:
    """List the whole tensors that the converter does not pass over."""
    dropped = _dropped_head(adapter)
    names = [name for name in adapter.whole_tensors if name not in dropped]
    return [name for name in names if not TOWER.search(name) and ".base_layer.weight" not in name]


def _corrections(adapter: AdapterTraits) -> dict[str, float]:
    """Work out, for each layer, PEFT's scale over llama.cpp's, which is lora_alpha / rank."""
    alpha = adapter.config.raw.get("lora_alpha")
    return {
        layer.module: layer.scale / (alpha / layer.rank if alpha else 1)
        for layer in adapter.layers
        if not TOWER.search(layer.module) and not layer.module.endswith(".experts")
    }


def _uneven_scales(adapter: AdapterTraits) -> list[str]:
    corrections = _corrections(adapter)
    first = next(iter(corrections.values()), 1.0)
    if all(math.isclose(each, first) for each in corrections.values()):
        return []
    return [module for module, each in corrections.items() if not math.isclose(each, 1)]


def _scaled_file(adapter: AdapterTraits) -> str | bool:
    correction = next(iter(_corrections(adapter).values()), 1.0)
    if math.isclose(correction, 1) or _uneven_scales(adapter):
        return False
    return f"{gguf_name(adapter.checkpoint, '-lora')}:{correction:.7g}"


def _base_is_tied(adapter: AdapterTraits) -> bool:
    """Whether the base's GGUF file has no head, so that the embedding serves as one."""
    base = adapter.base
    if base is None or not base.architecture.endswith(("CausalLM", "Generation", "LMHeadModel")):
        return False
    is_untied = modelconfig.lookup(base.config, "tie_word_embeddings") is False
    return text_architecture(base) in DROP_HEAD or not (base.stored_heads or is_untied)


def commands(adapter: AdapterTraits, flags: Chosen) -> list[list[str]]:
    """List the commands that convert the base and the adapter, and last the one that serves."""
    output = gguf_name(adapter.checkpoint, "-lora")
    convert = ["python", "convert_lora_to_gguf.py", str(adapter.checkpoint.folder)]
    # Without --base, it takes the base in the config for a Hub id, even if that is a folder.
    if adapter.base:
        convert += ["--base", str(adapter.base.checkpoint.folder)]
    elif not adapter.base_repository:
        convert += ["--base", "BASE"]
    without_base = [["llama-server", "-m", "BASE.gguf", *rules.arguments(flags)]]
    *convert_base, serve = models.commands(adapter.base, flags) if adapter.base else without_base
    plain = [] if "--lora-scaled" in flags else ["--lora", output]
    return [*convert_base, [*convert, "--outfile", output], [*serve, *plain]]


RULES = (
    *common.adapter_rules(
        loader=_LORA, shapes=_RUNTIME, files="adapter_model.safetensors adapter_model.bin"
    ),
    Rule[AdapterTraits](
        "fails",
        "biases or modules that were saved whole",
        lambda adapter: [name for name in _whole_text_tensors(adapter) if not _is_norm(name)],
        "converts only LoRA factors, and stops at these",
        MERGE,
        _LORA,
    ),
    Rule[AdapterTraits](
        "loses",
        "norms that were saved whole",
        lambda adapter: [name for name in _whole_text_tensors(adapter) if _is_norm(name)],
        "converts them, and then skips them when it loads the adapter",
        MERGE,
        _RUNTIME,
    ),
    Rule[AdapterTraits](
        "loses",
        "scales that differ between layers",
        _uneven_scales,
        "ignores alpha_pattern and use_rslora, so these layers get the wrong strength",
        "Rewrite it with one scale for all layers: {stack}\nOr merge it: {merge}",
        "src/llama-adapter.h",
    ),
    Rule[AdapterTraits](
        "loses",
        "weights for a vision or audio tower",
        lambda adapter: adapter.towers,
        "converts only those of the language model",
        MERGE,
        BASE_SOURCE,
    ),
    Rule[AdapterTraits](
        "fails",
        "LoRA on fused experts",
        lambda adapter: [layer.target for layer in adapter.fused_experts],
        "cannot convert it",
        MERGE,
        _LORA,
    ),
    Rule[AdapterTraits](
        "loses",
        "a trained output head on Gemma or Gemma 2",
        _dropped_head,
        "drops it without a warning, as it would drop the head of the merged model",
        "Serve it with PEFT, or train again with lm_head left as it is.",
        GEMMA_SOURCE,
    ),
    Rule[AdapterTraits](
        "fails",
        "LoRA on a head that is tied to the embedding",
        lambda a: (
            a.head_lora if _base_is_tied(a) and text_architecture(a.base) not in DROP_HEAD else []
        ),
        "converts it, and then cannot load it, because the base's GGUF file has no head",
        MERGE,
        _RUNTIME,
    ),
    Rule[AdapterTraits](
        "fails",
        "LoRA on an embedding that is tied to the head",
        lambda adapter: adapter.embedding_lora if _base_is_tied(adapter) else [],
        "applies the factors to the head too, where they do not fit, and aborts",
        MERGE,
        "src/llama-graph.cpp",
    ),
    Rule[AdapterTraits](
        "fails",
        "LoRA on the Conv1D layers of GPT-2",
        lambda a: (
            a.modules_like(r"\.c_(attn|proj|fc)$")
            if text_architecture(a.base) == "GPT2LMHeadModel"
            else []
        ),
        "transposes the update, which then does not fit or is wrong",
        MERGE,
        "conversion/gpt2.py",
    ),
    Rule[AdapterTraits](
        "fails",
        "BD-LoRA, QALoRA or replicated layers",
        lambda adapter: adapter.switched_on("use_bdlora", "use_qalora", "layer_replication"),
        "needs each pair of factors to have the shape of a tensor of the base",
        common.USE_PEFT,
        _RUNTIME,
    ),
    Rule[AdapterTraits](
        "loses",
        "an initialisation that changed the base, such as PiSSA",
        lambda a: [a.config.base_altering_init] if a.config.base_altering_init else [],
        "does not repeat that change, so it needs the changed base",
        "Convert it with PEFT's path_initial_model_for_weight_conversion.",
        _LORA,
        "warning",
    ),
    Rule[AdapterTraits](
        "loses",
        "a tokenizer of its own",
        lambda adapter: adapter.tokenizer_changes,
        "uses the base's, since a converted adapter holds none",
        MERGE,
        _LORA,
        "warning",
    ),
)
FLAGS = (
    Flag[AdapterTraits](
        "--lora-scaled",
        "another scale than lora_alpha / r, as with rsLoRA",
        _scaled_file,
        "src/llama-adapter.h",
        is_silent=True,
    ),
)
