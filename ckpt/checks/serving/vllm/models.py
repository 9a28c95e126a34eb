"""What vLLM asks of a whole model."""

from __future__ import annotations

from ckpt.checks.serving import common, rules
from ckpt.checks.serving.model_traits import ModelTraits
from ckpt.checks.serving.rules import Chosen, Flag, Rule
from ckpt.store.checkpoint import Checkpoint

_QUANTIZATIONS = """
    auto-round auto_awq auto_gptq awq awq_marlin compressed-tensors deepseek_v4_fp8 experts_int8
    fbgemm_fp8 fp8 gpt_oss_mxfp4 gptq gptq_marlin humming inc inkling2 modelopt modelopt_fp4
    modelopt_int8 modelopt_mixed modelopt_mxfp8 moe_wna16 mxfp4 mxfp8 quark torchao w4afp8
    """.split()
# It makes a classifier or an embedder from the generative class of the same family.
_POOLING_ENDINGS = ("ForSequenceClassification", "ForTokenClassification", "Model")
_GENERATIVE_ENDINGS = ("ForCausalLM", "ForConditionalGeneration", "LMHeadModel")

_REGISTRY = "model_executor/models/registry.py"
_CONFIGS = "transformers_utils/config.py"


def tags(model: ModelTraits | None) -> list[str] | None:
    """Look up the class that would serve the model. None if the list has none."""
    if model is None:
        return None
    listed, name = rules.architectures("vllm"), model.architecture
    families = [name.removesuffix(end) for end in _POOLING_ENDINGS if name.endswith(end)]
    candidates = [name, *(family + end for family in families for end in _GENERATIVE_ENDINGS)]
    return next((listed[each] for each in candidates if each in listed), None)


def location(checkpoint: Checkpoint) -> list[str]:
    """Name a model for `vllm serve`: by its Hub id and revision, or by its folder."""
    if checkpoint.revision and "@" in checkpoint.name:
        return [checkpoint.lasting_name, "--revision", checkpoint.revision]
    return [checkpoint.lasting_name if checkpoint.snapshot else str(checkpoint.folder)]


def commands(model: ModelTraits, flags: Chosen) -> list[list[str]]:
    return [["vllm", "serve", *location(model.checkpoint), *rules.arguments(flags)]]


RULES = (
    *common.model_rules(
        weights="model_executor/model_loader/default_loader.py",
        names="model_executor/models/utils.py",
        tokenizer="tokenizers/hf.py",
        files="*.safetensors *.bin *.pt",
    ),
    Rule[ModelTraits](
        "unknown",
        "an architecture that is not in this version's list",
        lambda model: [model.architecture] if model.architecture and tags(model) is None else [],
        "may still run it through its Transformers backend or a plugin",
        "Try it, or look for the architecture in the list of your version.",
        _REGISTRY,
    ),
    Rule[ModelTraits](
        "unknown",
        "a quantization that is not in this version's list",
        lambda m: (
            [m.quantization] if m.quantization and m.quantization not in _QUANTIZATIONS else []
        ),
        "stops at an unknown method, unless a plugin adds it",
        common.DEQUANTIZE,
        "model_executor/layers/quantization/__init__.py",
    ),
    Rule[ModelTraits](
        "loses",
        "an output head of its own on Cohere",
        lambda m: (
            m.own_heads if m.architecture in ("CohereForCausalLM", "Cohere2ForCausalLM") else []
        ),
        "drops the head and uses the embedding",
        common.KEEP_HEAD,
        "model_executor/models/commandr.py",
    ),
    Rule[ModelTraits](
        "fails",
        "a stored output head on Gemma 2",
        lambda model: model.stored_heads if model.architecture == "Gemma2ForCausalLM" else [],
        "has no place for it",
        common.REMOVE_HEAD,
        "model_executor/models/gemma2.py",
    ),
    Rule[ModelTraits](
        "loses",
        "another pooling than mean, first token or last token",
        lambda model: model.unusual_pooling,
        "pools in one of those three ways instead",
        common.USE_SENTENCE_TRANSFORMERS,
        _CONFIGS,
    ),
    Rule[ModelTraits](
        "unknown",
        "sentence-transformers modules other than Pooling, Dense and Normalize",
        lambda model: model.unusual_modules,
        "builds an embedder from those three only",
        "Compare its results with those of sentence-transformers.",
        _CONFIGS,
    ),
)
FLAGS = (
    Flag[ModelTraits](
        "--trust-remote-code",
        "a config class that only the model's own code defines",
        lambda model: model.needs_remote_code,
        _CONFIGS,
    ),
)
