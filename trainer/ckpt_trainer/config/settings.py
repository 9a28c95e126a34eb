"""The settings of a run, under the names that transformers and PEFT use for the same things."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal

from ckpt.errors import CkptError
from ckpt.model import modelconfig

Column = Literal["messages", "prompt", "input", "response", "system", "text", "images"]
Part = Literal["language_model", "projector", "tower"]
TrainOn = Literal["answers", "last_turn", "all"]
Interval = Literal["steps", "epoch"]
Tracker = Literal["none", "tensorboard", "wandb"]
Schedule = Literal[
    "linear",
    "cosine",
    "cosine_with_restarts",
    "cosine_with_min_lr",
    "polynomial",
    "constant",
    "constant_with_warmup",
    "inverse_sqrt",
    "warmup_stable_decay",
]
_LOADER_KWARGS = (
    "dtype torch_dtype device_map quantization_config load_in_4bit load_in_8bit".split()
)
_RENDERER_KWARGS = """
    messages tools tokenize chat_template add_generation_prompt continue_final_message
    """.split()


def _setting(default: Any, doc: str, least: float | None = None) -> Any:
    metadata = {"doc": doc, "least": least}
    if isinstance(default, dict):
        return field(default_factory=dict, metadata=metadata)
    return field(default=default, metadata=metadata)


@dataclass(frozen=True, kw_only=True)
class TrainConfig:
    """The settings of a training run. Only the first three are required."""

    model_name_or_path: str = field(
        metadata={
            "doc": "A causal language model, which may also take images: a folder or a Hub id."
        }
    )
    train_file: tuple[str, ...] = field(
        metadata={"doc": "Files, folders, patterns or datasets on the Hub: one, or a list."}
    )
    output_dir: str = field(metadata={"doc": "The run folder."})

    lora: dict[str, Any] | None = _setting(
        None,
        "Options of PEFT's `LoraConfig`. Left out, every weight is trained. A regular expression "
        "that takes over 3 seconds on the model's module names is refused.",
    )
    after: tuple[str, ...] = _setting((), "Earlier stages, which are merged into the model first.")
    continue_from: str | None = _setting(None, "An adapter to train further, in place of `lora`.")
    load_in_4bit: bool = _setting(
        False, "QLoRA: train the LoRA on a base that bitsandbytes rounds to NF4 as it loads."
    )
    train_parts: tuple[Part, ...] = _setting(
        ("language_model",),
        "What trains of a model that takes images, by `lora` or whole: any of `language_model`, "
        "`projector` and `tower`.",
    )
    model_kwargs: dict[str, Any] = _setting(
        {},
        "Passed to `from_pretrained`. `revision` picks the model's on the Hub, and `use_kernels` "
        "is off unless it is set here.",
    )
    attn_implementation: str | None = _setting(
        None, "Such as `sdpa`, `eager` or `flash_attention_2`."
    )

    eval_file: tuple[str, ...] = _setting((), "Samples for the evaluation loss.")
    eval_share: float = _setting(
        0.0, "In place of `eval_file`, hold out this share of the rows, chosen by `seed`.", 0
    )
    max_samples: int | None = _setting(None, "Read only the first so many rows of `train_file`.", 1)
    columns: dict[Column, str] = _setting(
        {}, "The names of columns that are not recognised by themselves."
    )
    image_folder: str | None = _setting(
        None, "Where the paths of images start. By default, at the folder of their data file."
    )
    processor_kwargs: dict[str, Any] = _setting(
        {}, "Settings of the model's image processor, such as `max_pixels`. Checkpoints keep them."
    )
    chat_template: str | None = _setting(
        None, "A Jinja template, or its file, in place of the model's."
    )
    chat_template_kwargs: dict[str, Any] = _setting(
        {}, "Variables for the template, such as `enable_thinking`. Use the same at inference."
    )
    train_on: TrainOn = _setting(
        "answers", "The targets: all `answers`, the `last_turn` only, or `all` with the prompts."
    )
    new_special_tokens: tuple[str, ...] = _setting(
        (), "Tokens to add to the tokenizer. Their embeddings are trained, also under LoRA."
    )
    eos_token: str | None = _setting(
        None, "The tokenizer's end token, for plain text and for templates that have none."
    )
    max_length: int | None = _setting(
        None, "Tokens in a sample. By default 2048, or the model's limit if that is lower.", 2
    )
    too_long: Literal["cut", "drop"] = _setting("cut", "What happens to a longer sample.")
    shuffle: bool = _setting(True, "A new order in each epoch.")

    max_steps: int | None = _setting(
        None, "The length of the run. It overrules `num_train_epochs`.", 1
    )
    num_train_epochs: float = _setting(1.0, "The length of the run, in passes over the data.", 1e-9)
    per_device_train_batch_size: int = _setting(4, "Samples in one forward pass.", 1)
    per_device_eval_batch_size: int | None = _setting(None, "By default as in training.", 1)
    gradient_accumulation_steps: int = _setting(1, "Forward passes in one step.", 1)

    learning_rate: float | None = _setting(
        None, "By default 2e-4 for LoRA and 2e-5 otherwise.", 1e-30
    )
    lr_scheduler_type: Schedule = _setting("linear", "One of transformers' schedules.")
    lr_scheduler_kwargs: dict[str, Any] = _setting({}, "Its options, such as `min_lr_rate`.")
    warmup_steps: int = _setting(0, "Steps in which the learning rate rises.", 0)
    warmup_ratio: float = _setting(0.0, "The same, as a share of the run.", 0)
    weight_decay: float = _setting(0.0, "For matrices. Biases and norms get none.", 0)
    adam_beta1: float = _setting(0.9, "AdamW's.", 0)
    adam_beta2: float = _setting(0.999, "AdamW's.", 0)
    adam_epsilon: float = _setting(1e-8, "AdamW's.", 1e-30)
    max_grad_norm: float = _setting(
        1.0, "Gradients are clipped to this norm. 0 switches that off.", 0
    )

    bf16: bool = _setting(False, "Compute in bf16. Trained weights stay in fp32.")
    fp16: bool = _setting(False, "Compute in fp16, with a loss scale.")
    gradient_checkpointing: bool = _setting(False, "Recompute activations to save memory.")
    zero_stage: int | None = _setting(
        None, "1, 2 or 3 shards the run with DeepSpeed. With 0, every rank holds all of it.", 0
    )
    offload: Literal["none", "optimizer", "all"] | None = _setting(
        None, "What ZeRO keeps in host memory. `all` adds the weights, and needs stage 3."
    )
    deepspeed: str | dict[str, Any] | None = _setting(
        None, "DeepSpeed settings, or their JSON file. `zero_stage` and `offload` overrule them."
    )
    ddp_timeout: int = _setting(
        1800, "Seconds that a step waits for another rank, before the run stops as hung.", 1
    )
    use_cpu: bool = _setting(False, "Leave the GPUs alone.")
    seed: int = _setting(42, "For the LoRA's start, the order of the data and dropout.", 0)
    full_determinism: bool = _setting(
        False, "Deterministic CUDA kernels, which an exact resume on a GPU needs."
    )

    save_strategy: Interval = _setting("steps", "Save by `steps`, or after each `epoch`.")
    save_steps: int | None = _setting(
        500, "Save every so many steps. A finished run always saves.", 1
    )
    save_minutes: float | None = _setting(
        None, "Also save when this long has passed since the last save.", 1e-9
    )
    save_total_limit: int | None = _setting(
        None, "Keep the last so many checkpoints, and the best.", 1
    )
    eval_strategy: Interval | None = _setting(
        None, "Evaluate by `steps`, or after each `epoch`. By default, as the run saves."
    )
    eval_steps: int | None = _setting(None, "By default, evaluate every `save_steps`.", 1)
    logging_steps: int = _setting(
        10, "Steps between lines, where there is no terminal for a bar.", 1
    )
    report_to: Tracker | tuple[Tracker, ...] = _setting(
        "none", "`tensorboard`, `wandb` or a list of both, besides `metrics.jsonl`."
    )

    def __post_init__(self) -> None:
        if reason := self._conflict():
            raise CkptError("config-invalid", f"In the config, {reason}.", "Correct the config.")

    def _conflict(self) -> str | None:
        if self.bf16 and self.fp16:
            return "bf16 and fp16 cannot both be on"
        if self.continue_from and self.lora is not None:
            return "continue_from brings its own LoRA, so lora must be left out"
        if self.warmup_steps and self.warmup_ratio:
            return "warmup_steps and warmup_ratio cannot both be set"
        if self.lr_scheduler_type == "constant" and (self.warmup_steps or self.warmup_ratio):
            return "the constant schedule has no warm-up: use constant_with_warmup"
        if max(self.warmup_ratio, self.adam_beta1, self.adam_beta2) >= 1:
            return "warmup_ratio, adam_beta1 and adam_beta2 must be below 1"
        if self.stage not in range(4):
            return "zero_stage, or deepspeed.zero_optimization.stage, must be 0, 1, 2 or 3"
        is_unread = isinstance(self.deepspeed, str)  # a file, which may give the stage
        if self.offload not in (None, "none") and not self.stage and not is_unread:
            return "offload needs a zero_stage"
        if self.offload == "all" and self.stage in (1, 2):
            return "offload: all needs zero_stage: 3"
        if self.load_in_4bit and not self.is_lora:
            return "load_in_4bit needs a `lora`, since weights in 4 bits cannot be trained"
        if self.load_in_4bit and self.stage == 3:
            return "load_in_4bit needs a zero_stage of 2 or lower, since ZeRO-3 cannot shard 4 bits"
        if self.seed >= 2**31:
            return "seed must be below 2**31"
        if not self.train_file:
            return "train_file names no file"
        if self.eval_steps and not self.evaluates:
            return "eval_steps needs an eval_file or an eval_share"
        if self.eval_strategy and not self.evaluates:
            return "eval_strategy needs an eval_file or an eval_share"
        if self.eval_steps and self.eval_strategy == "epoch":
            return "eval_steps and eval_strategy: epoch cannot both be set"
        if self.eval_file and self.eval_share:
            return "eval_file and eval_share cannot both be set"
        if self.eval_share >= 1:
            return "eval_share must be below 1"
        if not all(map(str.strip, self.new_special_tokens)):
            return "new_special_tokens holds an empty token"
        if taken := sorted(self.chat_template_kwargs.keys() & _RENDERER_KWARGS):
            return f"chat_template_kwargs cannot set {taken[0]}, which the trainer chooses"
        if "trust_remote_code" in self.model_kwargs:
            return "only the --trust-remote-code flag lets a model's code run"
        if self.model_kwargs.get("use_kernels") not in (None, True, False):
            return "model_kwargs.use_kernels must be true or false"
        if self.model_kwargs.keys() & {"token", "use_auth_token"}:  # every checkpoint has a copy
            return "model_kwargs must hold no token: run `hf auth login`"
        if "load_in_4bit" in self.model_kwargs:
            return "load_in_4bit belongs at the top, and not under model_kwargs"
        if chosen := sorted(self.model_kwargs.keys() & _LOADER_KWARGS):
            return f"model_kwargs cannot choose the dtype, the device or quantization ({chosen[0]})"
        return None

    @property
    def is_lora(self) -> bool:
        return self.lora is not None or self.continue_from is not None

    @property
    def evaluates(self) -> bool:
        return bool(self.eval_file or self.eval_share)

    @property
    def trackers(self) -> tuple[str, ...]:
        named = (self.report_to,) if isinstance(self.report_to, str) else self.report_to
        return tuple(name for name in dict.fromkeys(named) if name != "none")

    @property
    def bytes_per_value(self) -> int:
        """The size of a value in the forward and backward pass."""
        return 2 if self.bf16 or self.fp16 else 4

    def longest_sample(self, model_config: dict[str, Any]) -> int:
        limit = modelconfig.lookup(model_config, "max_position_embeddings", "n_positions")
        return self.max_length or min(2048, limit if type(limit) is int else 2048)

    @property
    def deepspeed_json(self) -> dict[str, Any]:
        """The user's DeepSpeed settings, which are empty until their file has been read."""
        return self.deepspeed if isinstance(self.deepspeed, dict) else {}

    @property
    def stage(self) -> int:
        if self.zero_stage is not None:
            return self.zero_stage
        stage = self._zero_section.get("stage", 0)
        return int(stage) if stage in range(4) else -1  # which __post_init__ refuses

    @property
    def offloaded(self) -> str:
        def is_on(key: str) -> bool:
            section = self._zero_section.get(key)
            return isinstance(section, dict) and section.get("device", "none") != "none"

        if self.offload or not self.stage:
            return self.offload or "none"
        if self.stage == 3 and is_on("offload_param"):
            return "all"
        is_legacy = self._zero_section.get("cpu_offload")
        return "optimizer" if is_on("offload_optimizer") or is_legacy else "none"

    @property
    def _zero_section(self) -> dict[str, Any]:
        section = self.deepspeed_json.get("zero_optimization")
        return section if isinstance(section, dict) else {}

    @property
    def peak_learning_rate(self) -> float:
        return self.learning_rate or (2e-4 if self.is_lora else 2e-5)
