"""What llama.cpp asks of a whole model."""

from __future__ import annotations

from ckpt.checks.serving import common, rules
from ckpt.checks.serving.model_traits import TOWER, ModelTraits
from ckpt.checks.serving.rules import Chosen, Flag, Rule
from ckpt.model import modelconfig
from ckpt.store.checkpoint import Checkpoint

_QUANTIZATIONS = """
    bitnet bsgemm-moe compressed-tensors fp8 gptq modelopt modelopt_mixed mxfp4 mxfp8
    """.split()
# It goes by the architecture of the language model's own config, except for these.
_CONVERTED_WHOLE = """
    Exaone4_5_ForConditionalGeneration HiggsAudio3Model KimiK31ForConditionalGeneration
    KimiK3ForConditionalGeneration NEOChatModel Nemotron3_5TranscribeForConditionalGeneration
    Sarashina2VisionForCausalLM Step3p7ForConditionalGeneration StepVLForConditionalGeneration
    """.split()
DROP_HEAD = ("GemmaForCausalLM", "Gemma2ForCausalLM")
_REFUSE_HEAD = ("CohereForCausalLM", "Cohere2ForCausalLM")
_PREFER_SENTENCEPIECE = """
    Gemma3ForCausalLM Gemma3ForConditionalGeneration Gemma3TextModel LlamaForCausalLM LlamaModel
    LlavaForConditionalGeneration MistralForCausalLM MixtralForCausalLM
    """.split()
_EMBEDDING_GEMMA = "Gemma3TextModel"
_KEEP_FIRST_DENSE = ("Lfm2Model", "Lfm2BidirectionalModel", "Lfm2BidirectionalForMaskedLM")
_DENSE_FLAG = "--sentence-transformers-dense-modules"

_LISTS = "conversion/__init__.py"
BASE_SOURCE = "conversion/base.py"
GEMMA_SOURCE = "conversion/gemma.py"
_ARGUMENTS = "common/arg.cpp"


def text_architecture(model: ModelTraits | None) -> str:
    """Name the architecture by which the converter picks its class for the text."""
    if model is None:
        return ""
    if model.architecture in _CONVERTED_WHOLE:
        return model.architecture
    named = map(modelconfig.architecture, reversed(modelconfig.text_sections(model.config)))
    return next(filter(None, named), "")


def _is_listed(architecture: str, tag: str) -> bool:
    return tag in rules.architectures("llama_cpp").get(architecture, ())


def _unlisted(model: ModelTraits) -> list[str]:
    name = text_architecture(model)
    return [name] if name and not _is_listed(name, "text") else []


def _converts_towers(model: ModelTraits) -> bool:
    if model.architecture == "LlavaForConditionalGeneration":
        vision = model.config.get("vision_config")
        return isinstance(vision, dict) and vision.get("model_type") == "pixtral"
    return _is_listed(model.architecture, "mmproj")


def _missing_key(model: ModelTraits, architecture: str, key: str) -> list[str]:
    return [key] if model.architecture == architecture and key not in model.config else []


def _missing_sentencepiece(model: ModelTraits) -> list[str]:
    if model.missing_tokenizer or not _is_listed(text_architecture(model), "sentencepiece"):
        return []
    return [f"no {name}" for name in model.lacks("tokenizer.model")]


def _dropped_tokens(model: ModelTraits) -> list[str]:
    name = text_architecture(model)
    prefers = name in _PREFER_SENTENCEPIECE or _is_listed(name, "sentencepiece")
    if prefers and (model.checkpoint.folder / "tokenizer.model").is_file():
        return model.tokens_only_in_tokenizer_json
    return []


def _dropped_dense(model: ModelTraits) -> list[str]:
    def is_read(path: str) -> bool:
        if model.architecture == _EMBEDDING_GEMMA:
            return not model.lacks(f"{path}/model.safetensors")
        return model.architecture in _KEEP_FIRST_DENSE and path == "1_Dense"

    return [m.path for m in model.dense_modules if not (m.is_plain_matrix and is_read(m.path))]


def gguf_name(checkpoint: Checkpoint, ending: str = "") -> str:
    """Name the converted file, without the separators of llama.cpp's lists of adapters."""
    name = checkpoint.lasting_name.replace("\\", "/").rpartition("/")[2]
    return f"{name.replace(',', '_').replace(':', '_')}{ending}.gguf"


def _projector_file(model: ModelTraits) -> str | bool:
    has_towers = _converts_towers(model) and model.tensors_like(TOWER)
    return f"mmproj-{gguf_name(model.checkpoint)}" if has_towers else False


def commands(model: ModelTraits, flags: Chosen) -> list[list[str]]:
    """List the commands that convert the model, and last the one that serves it."""
    checkpoint = model.checkpoint
    convert = ["python", "convert_hf_to_gguf.py", str(checkpoint.folder)]
    commands = [[*convert, "--outfile", gguf_name(checkpoint)]]
    if _DENSE_FLAG in flags:
        commands[0].append(_DENSE_FLAG)
    if projector := flags.get("--mmproj"):
        commands.append([*convert, "--mmproj", "--outfile", projector])
    serving = {name: value for name, value in flags.items() if name != _DENSE_FLAG}
    return [*commands, ["llama-server", "-m", gguf_name(checkpoint), *rules.arguments(serving)]]


RULES = (
    *common.model_rules(
        weights=BASE_SOURCE,
        names=BASE_SOURCE,
        tokenizer=BASE_SOURCE,
        files="model*.safetensors pytorch_model*.bin",
    ),
    Rule[ModelTraits](
        "fails",
        "an architecture that is not in this version's list",
        _unlisted,
        "has no converter for it",
        "Look for the architecture in the list of a later version.",
        _LISTS,
    ),
    Rule[ModelTraits](
        "fails",
        "a quantization that is not in this version's list",
        lambda m: (
            [m.quantization] if m.quantization and m.quantization not in _QUANTIZATIONS else []
        ),
        "cannot convert it",
        common.DEQUANTIZE,
        BASE_SOURCE,
    ),
    Rule[ModelTraits](
        "loses",
        "an output head of its own on Gemma or Gemma 2",
        lambda model: model.own_heads if text_architecture(model) in DROP_HEAD else [],
        "drops the head without a warning, and uses the embedding in its place",
        common.KEEP_HEAD,
        GEMMA_SOURCE,
    ),
    Rule[ModelTraits](
        "fails",
        "a stored output head on Cohere",
        lambda model: model.stored_heads if text_architecture(model) in _REFUSE_HEAD else [],
        "has no place for it",
        common.REMOVE_HEAD,
        "gguf-py/gguf/constants.py",
    ),
    Rule[ModelTraits](
        "fails",
        "a GPT-2 config without its old key for the context",
        lambda model: _missing_key(model, "GPT2LMHeadModel", "n_ctx"),
        "needs that key",
        "Add n_ctx to config.json, with the value of n_positions.",
        "conversion/gpt2.py",
    ),
    Rule[ModelTraits](
        "fails",
        "a GPT-NeoX config without its old key for RoPE",
        lambda model: _missing_key(model, "GPTNeoXForCausalLM", "rotary_pct"),
        "needs that key, which transformers 5 no longer writes",
        "Add rotary_pct to config.json, with the value of partial_rotary_factor, and convert "
        "under transformers 4.",
        "conversion/gptneox.py",
    ),
    Rule[ModelTraits](
        "fails",
        "no SentencePiece file",
        _missing_sentencepiece,
        "reads this architecture's vocabulary from no other file",
        "Copy tokenizer.model from the model that it was trained from.",
        BASE_SOURCE,
    ),
    Rule[ModelTraits](
        "loses",
        "added tokens that only tokenizer.json lists",
        _dropped_tokens,
        "reads tokenizer.model instead, and turns them into padding",
        "List them with their ids in a file added_tokens.json.",
        BASE_SOURCE,
    ),
    Rule[ModelTraits](
        "loses",
        "a vision or audio tower for which there is no converter",
        lambda m: [] if _converts_towers(m) or _unlisted(m) else m.tensors_like(TOWER),
        "converts only the language model",
        "Use it for text only, or serve it elsewhere.",
        _LISTS,
        "warning",
    ),
    Rule[ModelTraits](
        "loses",
        "a pooler under a BERT classifier",
        lambda m: (
            m.tensors_like(r"pooler\.dense")
            if m.architecture == "BertForSequenceClassification"
            else []
        ),
        "drops the pooler, so the scores differ",
        "Serve it with transformers.",
        "conversion/bert.py",
    ),
    Rule[ModelTraits](
        "fails",
        "another pooling than mean, first token or last token",
        lambda model: model.unusual_pooling,
        "stops, or keeps just one of several modes",
        common.USE_SENTENCE_TRANSFORMERS,
        BASE_SOURCE,
    ),
    Rule[ModelTraits](
        "loses",
        "sentence-transformers modules that are not converted",
        lambda model: _dropped_dense(model) + model.unusual_modules,
        "keeps the pooling, and for EmbeddingGemma and LFM2 the bare matrix of a Dense module",
        common.USE_SENTENCE_TRANSFORMERS,
        GEMMA_SOURCE,
    ),
)
FLAGS = (
    Flag[ModelTraits](
        _DENSE_FLAG,
        "the Dense modules of EmbeddingGemma",
        lambda model: model.architecture == _EMBEDDING_GEMMA and bool(model.dense_modules),
        GEMMA_SOURCE,
        is_silent=True,
    ),
    Flag[ModelTraits]("--mmproj", "a vision or audio tower", _projector_file, _LISTS),
    Flag[ModelTraits](
        "--embeddings",
        "a sentence-transformers model",
        lambda model: any(module.kind == "Pooling" for module in model.modules),
        _ARGUMENTS,
    ),
    Flag[ModelTraits](
        "--reranking",
        "a sequence classifier",
        lambda model: model.architecture.endswith("ForSequenceClassification"),
        _ARGUMENTS,
    ),
)
