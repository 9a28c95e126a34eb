"""Every finding code, and what the commands do about it. `--allow` and the docs use it too."""

import enum
from dataclasses import dataclass
from typing import Literal

Severity = Literal["error", "warning", "note"]


class Policy(enum.Enum):
    ALLOWABLE = "going on can make sense, so `--allow` passes it"
    BLOCKS = "it stops a write even as a warning, since the output would be wrong"
    PLANNED = "in an input, planning deals with it, or raises it with a better reason"
    RESUMABLE = "a trainer resumes through it, since it builds the model itself"
    DAMAGE = "an earlier checkpoint of the run may be free of it"
    IN_SHARDS = "the values may still be in the run's ZeRO or DCP shards"


ALLOWABLE, BLOCKS, PLANNED, RESUMABLE, DAMAGE, IN_SHARDS = Policy


@dataclass(frozen=True)
class Code:
    severity: Severity  # the usual one: a check may find a milder or a graver case
    meaning: str
    policies: tuple[Policy, ...] = ()
    seen_as: str = ""  # what other tools print when they meet it
    repair: str = ""  # how reading the checkpoint undoes it, without loss
    loses: str = ""  # what a resume goes without


def _error(meaning: str, *policies: Policy, **details: str) -> Code:
    return Code("error", meaning, policies, **details)


def _warning(meaning: str, *policies: Policy, **details: str) -> Code:
    return Code("warning", meaning, policies, **details)


def _note(meaning: str, *policies: Policy, **details: str) -> Code:
    return Code("note", meaning, policies, **details)


FAMILIES: dict[str, dict[str, Code]] = {
    "Files": {
        "no-weights": _error(
            "The folder has no weight file, often because the run only evaluated.",
            seen_as="does not contain a LoRA weight",
        ),
        "lfs-pointer": _error(
            "A Git LFS pointer stands in for the file.", seen_as="header too large"
        ),
        "wrong-format": _error(
            "The name says one format and the bytes another, such as an HTML error page.",
            seen_as="header too large",
        ),
        "file-empty": _error("The file has 0 bytes.", DAMAGE, seen_as="header too small"),
        "file-truncated": _error(
            "The file is shorter than its header says.",
            DAMAGE,
            seen_as="failed finding central directory",
        ),
        "file-corrupt": _error(
            "A bad header, unreadable JSON, a wrong hash or CRC, or zeros in place of weights.",
            DAMAGE,
        ),
        "file-unreadable": _error("The system refused to read a file."),
        "pickle-unsafe": _error(
            "Loading the pickle would run foreign code.", seen_as="Weights only load failed"
        ),
        "shard-missing": _error("The index names a shard that is not there.", DAMAGE),
        "index-mismatch": _error("The index is missing, or disagrees with its shards."),
        "stale-weights": _warning("A single file lies beside shards, and loaders take the file."),
        "adapter-beside-model": _warning(
            "Adapter files lie in a model's folder, so transformers applies them on top.", ALLOWABLE
        ),
        "json-bom": _note(
            "JSON with a byte order mark, which PEFT cannot read.",
            PLANNED,
            seen_as="Unexpected UTF-8 BOM",
        ),
        "manifest-stale": _warning("A config or tokenizer file changed after ckpt wrote it."),
        "manifest-newer": _error("A later version of ckpt wrote the folder in a newer format."),
        "save-incomplete": _error("A save was cut off before all of its files were written."),
    },
    "Tensors": {
        "tensor-zero-size": _error(
            "Tensors were saved under ZeRO-3 without being gathered.",
            IN_SHARDS,
            seen_as="size mismatch ... torch.Size([0])",
        ),
        "tensor-flattened": _error(
            "Matrices were saved as FSDP's flat slices.", IN_SHARDS, seen_as="size mismatch"
        ),
        "tensor-missing": _error(
            "An A lacks its B, or a layer lacks a tensor that the model needs.",
            ALLOWABLE,
            seen_as="newly initialized",
        ),
        "tensor-nonfinite": _error("A tensor holds NaN or infinity.", DAMAGE),
    },
    "Names": {
        "key-wrapper": _error(
            "The names hold a wrapper of DDP, FSDP, torch.compile or activation checkpointing.",
            seen_as="Found missing adapter keys",
            repair="removed the wrappers from its names",
        ),
        "key-double-wrap": _error(
            "The model was wrapped in PEFT twice or more.",
            seen_as="is not on the expected device meta",
            repair="removed the repeated PEFT prefix",
        ),
        "key-prefix-missing": _error(
            "The adapter's names do not start with `base_model.model.`.",
            seen_as="Found missing adapter keys",
            repair="put PEFT's prefix in its place",
        ),
        "key-adapter-name": _warning(
            "The adapter's own name is still in its keys.",
            repair="removed the adapter's name from its keys",
        ),
        "key-layout": _warning("The adapter has the module names of another transformers version."),
        "lora-embedded": _warning(
            "A whole model was saved with LoRA inside. An error unless its config wraps it again.",
            PLANNED,
            seen_as="newly initialized",
        ),
    },
    "Adapters": {
        "adapter-empty": _error(
            "The adapter file holds no LoRA weight.",
            IN_SHARDS,
            seen_as="does not contain a LoRA weight",
        ),
        "adapter-misnamed": _error(
            "The adapter's file has a name that PEFT does not look for.",
            seen_as="Repo id must be in the form",
            repair="took its weights from a file that PEFT would not find",
        ),
        "adapter-dialect": _warning(
            "Another tool, such as MLX, saved the adapter in a form of its own.",
            seen_as="KeyError: 'peft_type'",
            repair="translated its names and settings to PEFT's",
        ),
        "adapter-config-missing": _error(
            "There is no config.", PLANNED, seen_as="Can't find 'adapter_config.json'"
        ),
        "adapter-config-mismatch": _error(
            "The config disagrees with the tensors or omits them, or `lora_alpha` is 0.",
            PLANNED,
            seen_as="size mismatch",
        ),
        "adapter-config-newer": _warning("The config sets a key that ckpt does not know."),
        "adapter-unsupported": _note(
            "ckpt cannot merge this method or feature. An error when a merge is asked for.", BLOCKS
        ),
        "adapter-untrained": _error(
            "Every layer is as it started, such as a B of zeros. A warning when only some are.",
            ALLOWABLE,
            RESUMABLE,
        ),
        "adapter-partial-rows": _warning("Each B holds only one rank's rows.", IN_SHARDS),
        "adapter-unchanged": _warning("Successive checkpoints hold the same weights."),
        "adapter-alters-base": _warning(
            "PiSSA, OLoRA or the like changed the base, and the adapter was not converted. It "
            "stops a merge only where that change cannot be worked out again.",
            ALLOWABLE,
            BLOCKS,
        ),
        "saved-module-missing": _error(
            "A module that was trained whole is not in the file.", ALLOWABLE
        ),
        "side-weights": _warning(
            "Trained weights lie in a second file, which PEFT ignores.", ALLOWABLE, PLANNED
        ),
    },
    "An adapter and its base": {
        "base-unresolved": _warning(
            "The config names no base, or a path on another machine.", PLANNED
        ),
        "adapter-unmatched": _error(
            "The base has no place for an adapter tensor.", seen_as="Target modules ... not found"
        ),
        "base-mismatch": _error(
            "The base has other shapes, or other weights, than the one that was trained on.",
            ALLOWABLE,
            seen_as="size mismatch",
        ),
        "already-merged": _error("The base's lineage already holds the adapter.", ALLOWABLE),
        "adapter-continued": _error(
            "One stage is another trained further. A warning where the tensors leave it open.",
            ALLOWABLE,
        ),
        "stage-missing": _error("The adapter was trained on top of one that is absent.", ALLOWABLE),
        "stage-order": _error("The stages are not in the order of their training.", ALLOWABLE),
        "vocab-mismatch": _error(
            "The tokenizer or the config has more tokens than the embedding has rows.",
            ALLOWABLE,
            RESUMABLE,
            seen_as="index out of range in self",
        ),
        "setting-conflict": _error(
            "Two stages were trained with different settings, or one on another kind of model.",
            ALLOWABLE,
        ),
        "tie-conflict": _warning(
            "One side of tied weights differs. PEFT's own merge is wrong here."
        ),
        "quantized-base": _warning(
            "The base is quantized. An error in a merge if ckpt cannot decode its layout.", BLOCKS
        ),
        "rounding-loss": _warning(
            "Rounding took much of the update out of a merge, or would in 4 bits."
        ),
        "rank-loss": _warning("An extracted adapter's rank is too low for the whole change."),
    },
    "Models": {
        "model-partial": _error(
            "A whole model's config lies beside a small part of its weights.",
            ALLOWABLE,
            RESUMABLE,
            seen_as="newly initialized",
        ),
        "model-config-mismatch": _error(
            "The config calls for other tensors or shapes than the weights have.",
            seen_as="size mismatch",
        ),
        "eos-mismatch": _warning("The tokenizer's end token does not stop generation."),
        "companion-missing": _warning("There is no config, or a tokenizer lacks its vocabulary."),
        "remote-code-missing": _error(
            "`auto_map` names a file that is not there.",
            PLANNED,
            RESUMABLE,
            seen_as="does not appear to have a file named",
        ),
        "quant-config-stale": _error(
            "The config says quantized, and the weights are not.", ALLOWABLE, RESUMABLE
        ),
    },
    "ZeRO and DCP shards": {
        "zero-rank-missing": _error(
            "A rank's file is absent. After training on several nodes, it is often on another.",
            seen_as="Expected 8 of '*_optim_states.pt'",
        ),
        "zero-tag": _warning(
            "`latest` is absent, or names a folder that is.", seen_as="Unable to find 'latest' file"
        ),
        "zero-inconsistent": _error(
            "The rank files come from different steps or runs.", ALLOWABLE, DAMAGE
        ),
        "zero-frozen-absent": _warning(
            "Frozen weights were left out. An error when a model is asked for without a base.",
            BLOCKS,
        ),
        "zero-unsupported": _error(
            "Tensor, pipeline or expert parallelism, or another layout that ckpt does not assemble."
        ),
    },
    "Runs": {
        "resume-weights-only": _warning(
            "No optimizer state. Trainer resumes without a word.", loses="the optimizer's moments"
        ),
        "resume-scheduler": _warning(
            "No scheduler state.", loses="the place in the learning-rate schedule"
        ),
        "resume-rng": _warning(
            "No RNG state.", loses="the random state, so dropout and sampling differ"
        ),
        "data-changed": _error("The data is not what the run was trained on.", ALLOWABLE),
        "history-jump": _warning("The step, the loss or the learning rate jumps in the log."),
        "loss-flat": _warning("The log shows a run that learned nothing."),
    },
    "Serving": {
        "serving-unsupported": _error("With `--for`: vLLM or llama.cpp refuses it, or crashes."),
        "serving-loses": _error(
            "It runs there, but a part of it is lost. A warning where that may be harmless, and "
            "a note where a flag prevents it."
        ),
        "serving-unknown": _warning(
            "The rules do not say whether it works there, or its base is absent."
        ),
    },
    "Failures of a command": {
        "not-found": _error("There is no such path, repository or adapter."),
        "ambiguous": _error("There is more than one candidate."),
        "wrong-kind": _error("The command needs another kind of checkpoint."),
        "hub-unavailable": _error("The Hub could not be reached, or refused."),
        "device-unavailable": _error("The device is not there, or is full."),
        "input-changed": _error("An input was changed, replaced or deleted while it was read."),
        "output-exists": _error("The output would replace something."),
        "disk-full": _error("There is no room for the output."),
        "write-failed": _error("The system refused a write."),
        "alpha-unknown": _error("Nothing records `lora_alpha`, so any result would be a guess."),
        "stack-inexact": _error("No single adapter does what these do in turn."),
        "blend-inexact": _error("No single adapter has the weighted sum of these updates."),
        "blend-mismatch": _error("The inputs of a blend have other tensors, shapes or kinds."),
        "rank-unknown": _error("The change to extract is not of low rank, and no rank is given."),
        "config-invalid": _error("A training config has an unknown key or an impossible value."),
        "data-invalid": _error("A data file, or a row in it, cannot be read as a sample."),
        "model-unloadable": _error("transformers cannot load the model or its tokenizer."),
        "nothing-to-train": _error("There is no trainable parameter, or no target token."),
        "step-failed": _error("The model raised an error on a batch."),
        "loss-nonfinite": _error("The loss or its gradient became NaN or infinite."),
        "run-locked": _error("Another process is writing to the run."),
        "rank-failed": _error("A training process died, or cannot see the run folder."),
        "out-of-memory": _error(
            "A training step does not fit in memory, even one sample at a time."
        ),
        "verify-unavailable": _error("`--verify` cannot run this model here."),
        "verify-failed": _error("The merged model does not compute what base + adapter does."),
    },
}
CODES = {name: code for family in FAMILIES.values() for name, code in family.items()}


def codes_with(policy: Policy) -> list[str]:
    return sorted(name for name, code in CODES.items() if policy in code.policies)
