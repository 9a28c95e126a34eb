"""Reading and editing `config.json`, where a multimodal model nests its language model's keys."""

import copy
import itertools
import re

from ckpt.errors import CkptError
from ckpt.formats import limits
from ckpt.formats.dtypes import DType
from ckpt.formats.jsonfile import Json

TEXT_SECTIONS = ("text_config", "llm_config", "language_config", "decoder")
VOCABULARY_KEYS = ("padded_vocab_size", "vocab_size")
_LAYER_KEYS = re.compile(r"(\w+_)?(layers|depths?)|(num|n)_(\w+_)?(layer|blocks?|stages)(_\w+)?")
_EXPERT_KEYS = re.compile(r"(\w+_)?(experts|num_expert|expert_num)")
_COUNT_LIMITS = (
    (_LAYER_KEYS, limits.LAYERS),
    (re.compile(r"(num|n)_layers_\w+|block_sizes|block_repeats"), limits.LAYERS),
    (_EXPERT_KEYS, limits.REPEATS),
    (re.compile(r"(\w+_)?(heads?|codebooks|quantizers|num_inputs)"), limits.REPEATS),
    (re.compile(r"num_labels"), limits.LABELS),
)


def text_sections(config: Json) -> list[Json]:
    """The config itself and its language model's part, to read or to edit in place."""
    return [config, *(config[key] for key in TEXT_SECTIONS if isinstance(config.get(key), dict))]


def lookup(config: Json, *keys: str) -> object:
    """The first of these keys that is set, looking in the language model's part first."""
    values = (section.get(key) for section in reversed(text_sections(config)) for key in keys)
    return next((value for value in values if value is not None), None)


def check_sizes(config: Json, where: object) -> None:
    """Refuse counts of layers, experts and the like that would take hours to build."""
    pending = [("", config)]
    while pending:
        prefix, section = pending.pop()
        counts: dict[str, float] = {}
        for key, value in section.items():
            for each in value if isinstance(value, list) else [value]:
                if isinstance(each, dict):
                    pending.append((f"{prefix}{key}.", each))
                elif isinstance(each, int | float):
                    counts[str(key)] = max(each, counts.get(str(key), 0))
        for key, count in counts.items():
            for pattern, limit in _COUNT_LIMITS:
                if count > limit and pattern.fullmatch(key):
                    raise _too_many(where, f"{prefix}{key}", count, limit)
        for layers, experts in itertools.product(
            filter(_LAYER_KEYS.fullmatch, counts), filter(_EXPERT_KEYS.fullmatch, counts)
        ):
            if (total := counts[layers] * counts[experts]) > limits.EXPERTS:
                raise _too_many(where, f"{prefix}{layers} times {experts}", total, limits.EXPERTS)


def _too_many(where: object, what: str, count: float, limit: int) -> CkptError:
    message = f"In {where}, {what} is {count:,}, and no real model has over {limit:,}."
    return CkptError("file-corrupt", message, "Correct it, or download the file again.")


def architecture(config: Json) -> str | None:
    listed = config.get("architectures")
    return str(listed[0]) if isinstance(listed, list) and listed else None


def vocabulary_size(config: Json) -> int | None:
    size = lookup(config, *VOCABULARY_KEYS)
    return size if type(size) is int else None


def quantization(config: Json) -> str | None:
    """The name of the method, for a config that says its weights are quantized."""
    settings = quantization_settings(config)
    if not settings:
        return None
    fallback = "bitsandbytes" if any(key.startswith("load_in_") for key in settings) else "unknown"
    return str(settings.get("quant_method") or fallback)


def quantization_settings(config: Json) -> Json:
    settings = lookup(config, "quantization_config", "compression_config")
    return settings if isinstance(settings, dict) else {}


def dequantized(config: Json, dtype: DType) -> Json:
    plain = copy.deepcopy(config)
    for section in text_sections(plain):
        for key in ("quantization_config", "compression_config", "_pre_quantization_dtype"):
            section.pop(key, None)
    set_dtype(plain, dtype)
    return plain


def set_dtype(config: Json, dtype: DType) -> None:
    def replace_in(section: Json) -> None:
        for key, value in section.items():
            if key in ("dtype", "torch_dtype") and value is not None:
                section[key] = dtype.name
            elif isinstance(value, dict):
                replace_in(value)

    replace_in(config)
    if not (config.get("dtype") or config.get("torch_dtype")):
        config["torch_dtype"] = dtype.name  # the spelling that transformers 4 and 5 both read


def lora_keys(config: Json) -> list[str]:
    """The keys by which a model's own code may wrap it in LoRA as it loads."""
    # Not DeepSeek's q_lora_rank and the like, which size its attention.
    return [
        k for k, v in config.items() if v and "lora" in k.lower() and not k.endswith("_lora_rank")
    ]
