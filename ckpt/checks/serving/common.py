"""The rules that hold for both targets. Each target gives the file in which it was read."""

from __future__ import annotations

from ckpt.checks.serving.adapter_traits import AdapterTraits
from ckpt.checks.serving.model_traits import ModelTraits
from ckpt.checks.serving.rules import Rule

MERGE = "Merge it, then check the result with --for too: {merge}"
KEEP_HEAD = "Serve it with transformers, or train again with the head tied to the embedding."
REMOVE_HEAD = (
    "If it only repeats the embedding, save the model without it. If not, use transformers."
)
DEQUANTIZE = "Use an unquantized copy of the model."
USE_PEFT = "Serve it with PEFT."
USE_SENTENCE_TRANSFORMERS = "Serve it with sentence-transformers."


def model_rules(
    *, weights: str, names: str, tokenizer: str, files: str
) -> tuple[Rule[ModelTraits], ...]:
    """Build the rules for a model whose weights may be in any of `files`, which are patterns."""
    return (
        Rule[ModelTraits](
            "fails",
            "another layout than `save_pretrained` writes",
            lambda model: model.layout_faults(*files.split()),
            "needs a config, and whole weights under a file name that it knows",
            "Give the folder its config.json and a model.safetensors. For shards: {consolidate}",
            weights,
        ),
        Rule[ModelTraits](
            "fails",
            "LoRA weights inside the model",
            lambda model: model.tensors_like(r"\.base_layer\.weight$"),
            "stops at a tensor for which the architecture has no place",
            "Turn it into a plain model: {recover}",
            names,
        ),
        Rule[ModelTraits](
            "fails",
            "a value head on a language model",
            lambda model: model.value_head,
            "stops at a tensor for which the architecture has no place",
            "Save the model again without the value head.",
            names,
        ),
        Rule[ModelTraits](
            "fails",
            "no tokenizer",
            lambda model: model.missing_tokenizer,
            "looks for the tokenizer in the model's folder",
            "Copy the tokenizer files of the model that it was trained from into the folder.",
            tokenizer,
        ),
    )


def adapter_rules(*, loader: str, shapes: str, files: str) -> tuple[Rule[AdapterTraits], ...]:
    """Build the rules for an adapter whose weights may be in any of `files`."""
    return (
        Rule[AdapterTraits](
            "fails",
            "another layout than PEFT writes",
            lambda adapter: adapter.layout_faults(*files.split()),
            "loads adapter_config.json and one adapter_model file with PEFT's keys",
            "Rewrite it: {recover}",
            loader,
        ),
        Rule[AdapterTraits](
            "fails",
            "another method than LoRA",
            lambda adapter: adapter.other_method,
            "loads only LoRA",
            "Merge it into its base if the method allows that, or serve it with PEFT.",
            loader,
        ),
        Rule[AdapterTraits](
            "fails",
            "DoRA or a LoRA bias",
            lambda adapter: adapter.switched_on("use_dora", "lora_bias"),
            "supports neither",
            MERGE,
            loader,
        ),
        Rule[AdapterTraits](
            "fails",
            "trainable tokens",
            lambda adapter: adapter.token_rows,
            "stops at a tensor that is not a LoRA factor",
            MERGE,
            loader,
        ),
        Rule[AdapterTraits](
            "fails",
            "a larger vocabulary than its base",
            lambda adapter: adapter.added_rows,
            "cannot add an adapter's tokens to the base",
            MERGE,
            shapes,
        ),
        Rule[AdapterTraits](
            "loses",
            "trained weights under a LoRA on the embedding or head",
            lambda adapter: adapter.trained_embedding_copies,
            "skips them and uses the base's",
            MERGE,
            loader,
        ),
        Rule[AdapterTraits](
            "loses",
            "weights in a second file beside it",
            lambda adapter: adapter.side_files,
            "reads only the adapter's own file",
            MERGE,
            loader,
        ),
        Rule[AdapterTraits](
            "loses",
            "earlier stages that its base does not record",
            lambda adapter: adapter.absent_stages,
            "puts only this stage on the base",
            MERGE,
            loader,
            "warning",
        ),
        Rule[AdapterTraits](
            "loses",
            "a base that was rounded to NF4 in training",
            lambda adapter: adapter.rounded_matrices,
            "puts it on the unrounded weights",
            MERGE,
            loader,
            "warning",
        ),
        Rule[AdapterTraits](
            "loses",
            "sentence-transformers modules of its own",
            lambda adapter: adapter.own_modules,
            "reads no module from an adapter's folder",
            MERGE,
            loader,
            "warning",
        ),
    )
