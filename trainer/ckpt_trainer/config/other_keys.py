"""What to write here for the config keys of other trainers, and for keys that are mistyped."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Mapping

from ckpt.errors import CkptError

# Ours, and what transformers, TRL, LLaMA-Factory or ms-swift call it.
_RENAMED = {
    "model_name_or_path": "model base_model model_id_or_path",
    "train_file": "dataset dataset_name datasets data_path data_files",
    "eval_file": "validation_file eval_dataset val_dataset",
    "eval_share": "val_size split_dataset_ratio val_set_size dataset_test_ratio",
    "eval_strategy": "evaluation_strategy",
    "max_samples": "max_train_samples train_dataset_sample",
    "learning_rate": "lr",
    "num_train_epochs": "epochs num_epochs",
    "per_device_train_batch_size": "batch_size micro_batch_size",
    "max_length": "cutoff_len max_seq_length sequence_len",
    "too_long": "truncation_strategy",
    "shuffle": "disable_shuffling dataset_shuffle",
    "seed": "data_seed",
    "attn_implementation": "flash_attn attn_impl",
    "new_special_tokens": "add_special_tokens add_tokens additional_special_tokens",
    "chat_template": "chat_template_path",
    "columns": "dataset_text_field",
    "train_on: all": "train_on_prompt train_on_inputs",
    "train_on: last_turn": "mask_history",
    "train_on": "loss_scale assistant_only_loss completion_only_loss",
    "chat_template_kwargs.enable_thinking": "enable_thinking",
    "bf16: true": "torch_dtype dtype pure_bf16",
    "model_kwargs.rope_scaling": "rope_scaling",
    "load_in_4bit: true": "quantization_bit quantization_method quant_bits quant_method",
    "train_parts": """
        freeze_vision_tower freeze_multi_modal_projector freeze_language_model freeze_vit
        freeze_aligner freeze_llm
        """,
    "image_folder": "media_dir image_dir",
    "processor_kwargs": "image_max_pixels image_min_pixels max_pixels min_pixels",
    "lora.r": "lora_rank lora_r",
    "lora.lora_alpha": "lora_alpha",
    "lora.lora_dropout": "lora_dropout",
    "lora.bias": "lora_bias",
    "lora.target_modules": "target_modules lora_target lora_target_modules target_regex",
    "lora.modules_to_save": "modules_to_save additional_target",
    "lora.use_dora": "use_dora",
    "lora.use_rslora": "use_rslora",
    "after` or `continue_from": "adapter_name_or_path adapters",
    "--resume": "resume_from_checkpoint",
    "--trust-remote-code": "trust_remote_code",
}
_WITHOUT_A_KEY = {
    "Set `lora: {}` for a LoRA, and leave that out to train every weight.": (
        "finetuning_type train_type tuner_type sft_type use_peft"
    ),
    "Remove it: the model's own template is used, or the Jinja file in `chat_template`.": (
        "template template_type"
    ),
    "Remove it: give the paths themselves in `train_file`.": "dataset_dir",
    "Remove it: put a `system` column into the data.": "system default_system",
    "Remove it: add @REVISION to `model_name_or_path`.": "model_revision",
    "Remove it: ckpt train does supervised fine-tuning only.": "stage rlhf_type",
    "Remove it: the optimizer is AdamW.": "optim",
    "Remove it: samples are not packed.": "packing neat_packing padding_free",
    "Remove it: the base is plain, or in NF4 with `load_in_4bit: true`.": """
        load_in_8bit bnb_4bit_quant_type bnb_4bit_use_double_quant bnb_4bit_compute_dtype
        double_quantization quantization_type
        """,
    "Remove it: a run is never overwritten.": "overwrite_output_dir",
    "Remove it: it is not needed here.": """
        do_train do_eval overwrite_cache preprocessing_num_workers dataloader_num_workers plot_loss
        dataset_num_proc save_only_model use_hf model_type load_from_cache_file
        run_name logging_dir model_author model_name streaming remove_unused_columns
        """,
}
_HINTS = {
    **{key: f"Did you mean `{ours}`?" for ours, keys in _RENAMED.items() for key in keys.split()},
    **{key: hint for hint, keys in _WITHOUT_A_KEY.items() for key in keys.split()},
}


def refuse_unknown(
    given: Iterable[object],
    known: Iterable[str],
    source: str,
    aliases: Mapping[str, str] | None = None,
) -> None:
    """Name every unknown key at once. Without `aliases`, these are the top keys of a config."""
    names = list(known)
    if not (unknown := [str(key) for key in given if key not in names]):
        return
    hints = _HINTS
    if aliases is not None:
        hints = {key: f"Did you mean `{ours}`?" for key, ours in aliases.items()}
    fixes = [_hint(key, names, hints) for key in unknown]
    if len(unknown) == 1:
        raise CkptError("config-invalid", f"{source} has the unknown key `{unknown[0]}`.", fixes[0])
    listed = ", ".join(f"`{key}`" for key in unknown)
    fix = "\n".join(f"{key}: {fix}" for key, fix in zip(unknown, fixes, strict=True))
    raise CkptError("config-invalid", f"{source} has the unknown keys {listed}.", fix)


def _hint(key: str, known: list[str], hints: Mapping[str, str]) -> str:
    spellings = {**hints, **{name: f"Did you mean `{name}`?" for name in known}}
    if close := difflib.get_close_matches(key.strip().lower(), list(spellings), 1, 0.8):
        return spellings[close[0]]
    return "The keys are listed in docs/training-config.md."
