"""Any model class of transformers at tiny size, from its default config, with a LoRA on it."""

import copy
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from transformers.models.auto import modeling_auto

from ckpt.verify import outputs
from ckpt.verify.probes import Prober

MAX_PARAMETERS = 40_000_000
VOCABULARY = 320
TARGETS_AT_EACH_END = 8
# The Auto tables in which a model type's representative is looked for, before all the others.
PREFERRED = """
    FOR_IMAGE_TEXT_TO_TEXT FOR_SEQ_TO_SEQ_CAUSAL_LM FOR_SPEECH_SEQ_2_SEQ FOR_MASKED_LM FOR_CAUSAL_LM
    """.split()
# Width and layers, in the order in which they are tried. None keeps the default.
SIZES = [(32, 2), (256, 2), (128, 2), (None, 2), (32, None)]
WIDTHS = """
    hidden_size d_model n_embd n_embed dim embed_dim embedding_size embedding_dim hidden_dim emb_dim
    d_embed projection_dim out_hidden_size word_embed_proj_dim encoder_hidden_size output_dim
    decoder_hidden_size pooler_hidden_size mm_hidden_size text_hidden_size audio_hidden_size
    lru_width attention_hidden_size condition_dim codebook_dim d_latents
    """.split()
HEADS = """
    num_attention_heads num_key_value_heads n_head n_heads num_heads attention_heads num_kv_heads
    encoder_attention_heads decoder_attention_heads decoder_num_attention_heads
    """.split()
DEPTHS = """
    num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers num_decoder_layers
    num_encoder_layers decoder_num_hidden_layers depth num_self_attends_per_block
    """.split()
# The most that each setting may be: at any width, and at the narrowest.
LIMITS = {
    32: """
        intermediate_size ffn_dim d_ff n_inner d_inner encoder_ffn_dim decoder_ffn_dim mlp_dim
        ffn_hidden_size moe_intermediate_size shared_expert_intermediate_size
        shared_intermediate_size intermediate_size_mlp expert_ffn_hidden_size
        dense_intermediate_size decoder_intermediate_size
        """,
    16: "kv_lora_rank q_lora_rank chunk_size mamba_chunk_size",
    8: "mamba_d_state ssm_state_size state_size num_queries",
    4: "num_experts num_local_experts n_routed_experts moe_num_experts",
    2: """
        num_experts_per_tok num_experts_per_token moe_topk moe_k linear_num_key_heads
        linear_num_value_heads
        """,
    1: "n_group n_groups mamba_n_groups topk_group first_k_dense_replace",
    VOCABULARY: """
        vocab_size src_vocab_size tgt_vocab_size decoder_vocab_size vocab_size_per_layer_input
        entity_vocab_size unpadded_vocab_size
        """,
}
NARROWEST_LIMITS = {
    32: "qk_head_dim mamba_d_head mamba_head_dim",
    16: """
        head_dim d_kv d_head kv_channels v_head_dim qk_rope_head_dim qk_nope_head_dim
        linear_key_head_dim linear_value_head_dim
        """,
    8: "rotary_dim",
    2: "mamba_n_heads mamba_num_heads",
}
# What some default configs leave for the user to set.
REQUIRED = {
    "vocab_size": VOCABULARY,
    "num_key_value_heads": 2,
    "num_experts": 4,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "prediction_length": 4,
    "mask_token_id": 4,
}


def names(*, every: bool) -> list[str]:
    """List the classes that an Auto class names: all of them, or one for each model type."""
    tables = [f"MODEL_{task}_MAPPING_NAMES" for task in PREFERRED] + ["MODEL_MAPPING_NAMES"]
    tables += [name for name in sorted(vars(modeling_auto)) if name.endswith("_MAPPING_NAMES")]
    by_type: dict[str, list[str]] = {}
    for table in (getattr(modeling_auto, name) for name in tables if name.startswith("MODEL_")):
        for model_type, found in table.items():
            by_type.setdefault(model_type, []).extend([found] if isinstance(found, str) else found)
    return sorted({name for found in by_type.values() for name in (found if every else found[:1])})


def save(name: str, folder: Path) -> None:
    """Save the class as `base` and a LoRA on it as `adapter`."""
    torch.manual_seed(0)
    model = build(getattr(transformers, name), folder)
    with torch.no_grad():  # no zeros or ones, behind which a mistake could hide
        for tensor in model.state_dict().values():
            if tensor.is_floating_point():
                tensor.add_(0.02 * torch.randn_like(tensor))
    model.save_pretrained(folder / "base")
    config = peft.LoraConfig(r=2, target_modules=targets(model), init_lora_weights=False)
    wrapped = peft.get_peft_model(model, config)
    wrapped.save_pretrained(folder / "adapter", save_embedding_layers=False)


def build(cls: Any, folder: Path) -> Any:
    """Build the first size that runs, or else the first that can be built at all."""
    defaults, built, errors = cls.config_class().to_dict(), [], []
    for width, layers in SIZES:
        try:
            model = build_from(cls, dict(shrunk(copy.deepcopy(defaults), width, layers)))
        except Exception as error:  # a constructor can raise anything
            errors.append(error)
            continue
        with torch.no_grad():
            probes = Prober(model, folder, None, False).groups([])
            if not probes or outputs.first_that_run(model, probes[:1])[0]:
                return model
            if len(probes) > 1 and outputs.first_that_run(model, probes)[0]:
                built.insert(0, model)  # it may need an image beside its text
        built = built[:1] or [model]
    if not built:
        raise errors[0]
    return built[0]


def build_from(cls: Any, settings: dict[str, Any]) -> Any:
    config = cls.config_class.from_dict(settings)
    with torch.device("meta"):
        parameters = cls(copy.deepcopy(config)).num_parameters()
    if parameters > MAX_PARAMETERS:
        raise ValueError(f"it still has {parameters:,} parameters")
    return cls(config).float().eval()


def shrunk(
    settings: dict[str, Any], width: int | None, layers: int | None
) -> Iterator[tuple[str, Any]]:
    """Give a config's settings, made this narrow and cut to this many layers."""
    tables = [LIMITS, NARROWEST_LIMITS] if width == 32 else [LIMITS]
    limits = {key: most for table in tables for most, keys in table.items() for key in keys.split()}
    if width and "depths" not in settings:  # a model in stages derives its widths
        limits |= dict.fromkeys(WIDTHS, width) | dict.fromkeys(HEADS, 2)
    if layers:
        limits |= dict.fromkeys(DEPTHS, layers)
    depths = [settings[key] for key in DEPTHS if type(settings.get(key)) is int]
    patch = settings.get("patch_size")
    for key, value in settings.items():
        if isinstance(value, dict) and "model_type" in value:
            value = dict(shrunk(value, width, layers))
        elif value is None and key == "head_dim" and width:
            value = width // 2
        elif value is None:
            value = REQUIRED.get(key)
        elif type(value) is int and key in limits:
            value = min(value, limits[key])
        elif type(value) is int and "token_i" in key and value >= VOCABULARY:
            value = VOCABULARY - 1 - value % 61
        elif layers and isinstance(value, list) and len(value) in depths and len(value) > 4:
            value = [*value[: layers - 1], value[-1]]  # one entry for each layer
        elif key == "depths" and isinstance(value, list | tuple) and type(value[0]) is int:
            value = [1 for _ in value]
        elif key == "image_size" and "depths" not in settings and type(value) is type(patch) is int:
            value = min(value, 4 * patch)
        yield key, value


def targets(model: Any) -> list[str]:
    """Name the first and last linear layers, which lie in different towers, or convolutions."""
    is_mamba = any("Mamba" in type(module).__name__ for module in model.modules())
    head = model.get_output_embeddings() if hasattr(model, "lm_head") else None
    modules = {
        name: module
        for name, module in model.named_modules()
        if module is not head
        and getattr(module, "groups", 1) == 1
        # PEFT refuses the first, and the model bypasses a LoRA on the second.
        and not (is_mamba and name.endswith((".out_proj", ".dt_proj")))
    }
    linear = (torch.nn.Linear, transformers.pytorch_utils.Conv1D)
    found = (
        [name for name, module in modules.items() if type(module) in linear]
        or [name for name, module in modules.items() if isinstance(module, linear)]
        or [name for name, m in modules.items() if isinstance(m, torch.nn.Conv1d | torch.nn.Conv2d)]
    )
    found = [name for name in found if modules[name].weight.numel()]
    return list(dict.fromkeys([*found[:TARGETS_AT_EACH_END], *found[-TARGETS_AT_EACH_END:]]))
