"""What a file in a checkpoint folder is for, going by its name."""

import re
from fnmatch import fnmatchcase
from pathlib import PurePosixPath

from ckpt.formats import weights

MANIFEST = "ckpt.json"
CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"
GENERATION_CONFIG = "generation_config.json"
TRAINER_STATE = "trainer_state.json"
CARD = "README.md"
# In a run of our own trainer.
RUN_CONFIG = "config.yaml"
METRICS = "metrics.jsonl"
PARENTS = "parents"
STATE = "state"
TOKENIZED = "tokenized"
RUN_LOCK = ".ckpt-lock"

IS_STATE = "it is the state of a training run"

# A pattern that ends in "/" names a folder, with all that is in it.
_TRAINING_STATE = """
    optimizer*.pt optimizer*.bin optimizer*.safetensors scheduler*.pt scheduler*.bin scaler*.pt
    rng_state*.pth random_states_*.pkl sampler*.bin dl_state_dict*.bin custom_checkpoint_*.pkl
    training_args.bin trainer_state.json pytorch_model_fsdp*.bin latest latest_universal
    zero_to_*.py *mp_rank_*_states.pt *.distcp *_world_size_*_rank_*.pt fsdp_config.json
    latest_checkpointed_iteration.txt
    global_step*/ pytorch_model_fsdp_*/ optimizer_*/ state/ parents/ checkpoint-*/
    tmp-checkpoint-*/ last-checkpoint/ best-checkpoint/
    """.split()
# Argument files can hold a Hub token, so they are never copied or printed.
_LOGS_AND_ARGUMENTS = """
    README.md *_results.json *.jsonl *.png *_log.txt *.log events.out.tfevents.* runs/ images/
    wandb/ __pycache__/ args.json sft_args.json training_args.json training_args.yaml
    llamaboard_config.yaml additional_config.json
    """.split()
_WEIGHT_COPIES = """
    model.safetensors* model-*-of-*.safetensors model.[bf][fp][0-9]*.safetensors* pytorch_model.bin*
    pytorch_model-*-of-*.bin pytorch_model.[bf][fp][0-9]*.bin*
    consolidated* tf_model* flax_model* rust_model.ot model.ckpt* *.onnx *.onnx_data *.onnx.data
    *.gguf *.ggml *.tflite *.mlmodel *.mlpackage/ *.nemo openvino_model* original/ onnx/
    openvino/ coreml/ metal/
    """.split()


def noise_reason(relative: str) -> str | None:
    """Say why a file or folder is no part of a model, if its name shows that."""
    if is_training_state(relative):
        return IS_STATE
    if is_log(relative):
        return "it is a log, a card or a trainer's arguments"
    return "it is hidden" if is_hidden(relative) else None


def is_training_state(relative: str) -> bool:
    return _matches(relative, _TRAINING_STATE)


def checkpoint_number(name: str) -> int | None:
    """The number in the name of a run's checkpoint folder."""
    match = re.fullmatch(r"(?:tmp-)?checkpoint-([0-9]{1,18})", name)
    return int(match[1]) if match else None


def is_our_state(relative: str) -> bool:
    return relative.startswith(f"{STATE}/")


def is_log(relative: str) -> bool:
    return _matches(relative, _LOGS_AND_ARGUMENTS)


def is_hidden(relative: str) -> bool:
    return any(part.startswith(".") for part in PurePosixPath(relative).parts)


def is_model_weights(relative: str) -> bool:
    """The model's own weights, in any format or export."""
    return _matches(relative, _WEIGHT_COPIES)


def is_adapter_file(relative: str) -> bool:
    return _matches(
        relative, [ADAPTER_CONFIG, "adapter_model*", weights.MLX_FILE, f"[0-9]*_{weights.MLX_FILE}"]
    )


def describes_model(relative: str) -> bool:
    """Weights, and the configs and tokenizer files that loaders read with them."""
    settings = [MANIFEST, "*config.json", "tokenizer*", "chat_template*", "*tokens*.json", "vocab*"]
    return is_model_weights(relative) or is_adapter_file(relative) or _matches(relative, settings)


def may_hold_tensors(relative: str) -> bool:
    return PurePosixPath(relative).suffix in weights.SUFFIXES


def is_payload(relative: str) -> bool:
    """Weights or training state, where a change is damage. People do edit the other files."""
    return may_hold_tensors(relative) or PurePosixPath(relative).parent.name == STATE


def _matches(relative: str, patterns: list[str]) -> bool:
    first, slash, _ = relative.partition("/")
    return any(
        bool(slash) == pattern.endswith("/") and fnmatchcase(first + slash, pattern)
        for pattern in patterns
    )
