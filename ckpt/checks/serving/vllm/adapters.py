"""What vLLM asks of an adapter."""

from __future__ import annotations

import json
from collections import Counter

from ckpt.checks.serving import common, rules
from ckpt.checks.serving.adapter_traits import AdapterTraits
from ckpt.checks.serving.common import MERGE
from ckpt.checks.serving.rules import Chosen, Flag, Rule
from ckpt.checks.serving.vllm.models import location, tags
from ckpt.model.tokenizer import TEMPLATE

_RANKS = (16, 32, 64, 128, 256, 320, 512)  # from the default up
_PLAIN_INITS = "gaussian eva orthogonal mica lora_ga".split()
_SKIPPED = ("embed_tokens.base_layer.weight", "lm_head.base_layer.weight")
_MIXED_EXPERTS = "--enable-mixed-moe-lora-format"
_LORA_CONFIG = "config/lora.py"
_PEFT = "lora/peft_helper.py"
_LOADER = "lora/lora_model.py"
_MANAGER = "lora/model_manager.py"


def _base_has(adapter: AdapterTraits, tag: str) -> bool:
    return tag in (tags(adapter.base) or ())


def _base_lacks(adapter: AdapterTraits, tag: str) -> bool:
    return tags(adapter.base) is not None and not _base_has(adapter, tag)


def _unloadable_tensors(adapter: AdapterTraits) -> list[str]:
    """List the whole tensors that it refuses, or else the modules of the config that it does."""
    head = adapter.classifier_head
    tensors = [n for n in adapter.whole_tensors if n not in head and not n.endswith(_SKIPPED)]
    allowed = ["classifier", "score"]
    if adapter.config.task_type in ("SEQ_CLS", "TOKEN_CLS"):
        allowed.append("pre_classifier")
    return tensors or [name for name in adapter.config.modules_to_save if name not in allowed]


def _unusual_init(adapter: AdapterTraits) -> list[str]:
    init = adapter.config.raw.get("init_lora_weights")
    return [init] if isinstance(init, str) and init.lower() not in _PLAIN_INITS else []


def _lone_expert_parameters(adapter: AdapterTraits) -> list[str]:
    counts = Counter(layer.module for layer in adapter.fused_experts)
    return [layer.target for layer in adapter.fused_experts if counts[layer.module] == 1]


def _renamed_mixtral_modules(adapter: AdapterTraits) -> list[str]:
    is_mixtral = adapter.base and adapter.base.architecture == "MixtralForCausalLM"
    return adapter.modules_like(r"\.mlp\.") if is_mixtral else []


def _rank_limit(adapter: AdapterTraits) -> str | bool:
    enough = [rank for rank in _RANKS if rank >= adapter.largest_rank]
    return str(enough[0]) if enough and enough[0] != _RANKS[0] else False


def _label_limit(adapter: AdapterTraits) -> str | bool:
    labels = adapter.base.labels if adapter.base else None
    return str(adapter.labels) if labels and adapter.labels > labels else False


def _has_other_expert_layout(adapter: AdapterTraits) -> bool:
    if _base_has(adapter, "fused-expert-lora"):
        return bool(adapter.modules_like(r"\.experts\.[0-9]+\."))
    return bool(adapter.fused_experts)


def _own_tokenizer(adapter: AdapterTraits) -> str | bool:
    is_needed = adapter.tokenizer_changes and adapter.tokenizer.vocabulary_files()
    return str(adapter.checkpoint.home) if is_needed else False


def _own_template(adapter: AdapterTraits) -> str | bool:
    file = adapter.checkpoint.home / TEMPLATE
    is_needed = "chat template" in adapter.tokenizer_changes and not _own_tokenizer(adapter)
    return str(file) if is_needed and file.is_file() else False


def commands(adapter: AdapterTraits, flags: Chosen) -> list[list[str]]:
    base = (
        location(adapter.base.checkpoint) if adapter.base else [adapter.base_repository or "BASE"]
    )
    path = str(adapter.checkpoint.folder)
    module = f"tuned={path}"
    is_fused = _MIXED_EXPERTS in flags and bool(adapter.fused_experts)
    if is_fused or "," in path:  # it takes whatever holds a comma for JSON
        module = json.dumps({"name": "tuned", "path": path, "is_3d_lora_weight": is_fused})
    return [["vllm", "serve", *base, *rules.arguments(flags), "--lora-modules", module]]


RULES = (
    *common.adapter_rules(
        loader=_LOADER,
        shapes=_LOADER,
        files="adapter_model.safetensors adapter_model.bin adapter_model.pt",
    ),
    Rule[AdapterTraits](
        "fails",
        "a base that takes no adapters",
        lambda a: [a.base.architecture] if a.base and _base_has(a, "no-lora") else [],
        "serves this architecture only without LoRA",
        MERGE,
        _LORA_CONFIG,
    ),
    Rule[AdapterTraits](
        "fails",
        f"a rank above {_RANKS[-1]}",
        lambda a: [str(a.largest_rank)] if a.largest_rank > _RANKS[-1] else [],
        "allows no --max-lora-rank that large",
        MERGE,
        _LORA_CONFIG,
    ),
    Rule[AdapterTraits](
        "fails",
        "trained biases",
        lambda a: (
            [] if a.config.raw.get("bias", "none") == "none" else [f"bias={a.config.raw['bias']}"]
        ),
        "refuses any setting of bias but none",
        MERGE,
        _PEFT,
    ),
    Rule[AdapterTraits](
        "fails",
        "aLoRA, BD-LoRA, QALoRA or replicated layers",
        lambda a: a.switched_on(
            "alora_invocation_tokens", "use_bdlora", "use_qalora", "layer_replication"
        ),
        "supports none of them",
        common.USE_PEFT,
        _PEFT,
    ),
    Rule[AdapterTraits](
        "fails",
        "an initialisation that may have changed the base, such as PiSSA",
        _unusual_init,
        f"accepts only the default and these: {', '.join(_PLAIN_INITS)}",
        "Convert it with PEFT's path_initial_model_for_weight_conversion. If the base already "
        "holds the changed weights, set init_lora_weights to true in adapter_config.json.",
        _PEFT,
    ),
    Rule[AdapterTraits](
        "fails",
        "modules that were saved whole",
        _unloadable_tensors,
        "loads no such module but a single layer named score or classifier",
        MERGE,
        "lora/utils.py",
    ),
    Rule[AdapterTraits](
        "fails",
        "a classification head that its base lacks",
        lambda a: a.classifier_head if a.base and a.base.labels is None else [],
        "can replace the head of a classifier, but cannot add one",
        MERGE,
        _MANAGER,
    ),
    Rule[AdapterTraits](
        "fails",
        "LoRA on the embedding or head of an architecture that takes none",
        lambda a: a.embedding_lora + a.head_lora if _base_has(a, "no-embedding-lora") else [],
        "stops at a module that it does not adapt",
        MERGE,
        "lora/utils.py",
    ),
    Rule[AdapterTraits](
        "loses",
        "LoRA on a vision or audio tower of an architecture that takes none",
        lambda a: a.towers if _base_lacks(a, "tower-lora") else [],
        "adapts only the language model",
        MERGE,
        _MANAGER,
    ),
    Rule[AdapterTraits](
        "loses",
        "LoRA on Mixtral's experts or router under the names of transformers 5",
        _renamed_mixtral_modules,
        "calls that block block_sparse_moe, and skips a LoRA whose name matches nothing",
        MERGE,
        "model_executor/models/mixtral.py",
    ),
    Rule[AdapterTraits](
        "unknown",
        "LoRA on only one parameter of fused experts",
        _lone_expert_parameters,
        "tells the two apart by their keys, and takes a lone one for down_proj",
        MERGE,
        _PEFT,
    ),
)
FLAGS = (
    Flag[AdapterTraits]("--enable-lora", "any adapter", lambda _: True, "engine/arg_utils.py"),
    Flag[AdapterTraits]("--max-lora-rank", f"a rank above {_RANKS[0]}", _rank_limit, _LORA_CONFIG),
    Flag[AdapterTraits](
        "--enable-lora-embedding-modules",
        "LoRA on the embedding or head",
        lambda a: bool(a.embedding_lora or a.head_lora) and not _base_has(a, "no-embedding-lora"),
        _MANAGER,
        is_silent=True,
    ),
    Flag[AdapterTraits](
        "--enable-tower-connector-lora",
        "LoRA on a vision or audio tower",
        lambda adapter: bool(adapter.towers) and not _base_lacks(adapter, "tower-lora"),
        _MANAGER,
        is_silent=True,
    ),
    Flag[AdapterTraits](
        _MIXED_EXPERTS,
        "LoRA on experts in the layout that the architecture does not expect",
        _has_other_expert_layout,
        _MANAGER,
    ),
    Flag[AdapterTraits](
        "--max-lora-cls-labels", "more labels than the base has", _label_limit, _MANAGER
    ),
    Flag[AdapterTraits](
        "--tokenizer", "a tokenizer of its own", _own_tokenizer, "lora/worker_manager.py", True
    ),
    Flag[AdapterTraits](
        "--chat-template", "a template of its own", _own_template, "lora/worker_manager.py", True
    ),
)
