"""The footprint of a usual decoder of these sizes, for a model that cannot be traced."""

from __future__ import annotations

import re
from pathlib import Path

from ckpt.formats import filenames, jsonfile
from ckpt.formats.jsonfile import Json
from ckpt.model import modelconfig
from ckpt_trainer.config.settings import TrainConfig
from ckpt_trainer.memory.footprint import Footprint, MemorySplit, ParameterCounts, highest

# What models call each of a layer's matrices.
_NAMES = {
    "q": "q_proj|wq|query",
    "k": "k_proj|wk|key",
    "v": "v_proj|wv|value",
    "qkv": "query_key_value|qkv_proj|wqkv|c_attn|W_pack",
    "o": "o_proj|wo|dense|out_proj",
    "up": "up_proj|gate_proj|w1|w2|w3|fc1|c_fc",
    "gate_up": "dense_h_to_4h|gate_up_proj",
    "down": "dense_4h_to_h|down_proj|fc2|c_proj",
}


class UnknownSize(Exception):
    """The model's config lacks this key, under all the names that the formula knows."""


class Formula:
    def __init__(self, settings: Json) -> None:
        def size(*keys: str, default: int | None = None) -> int:
            value = modelconfig.lookup(settings, *keys)
            if type(value) is int and value > 0:
                return value
            if default is None:
                raise UnknownSize(keys[0])
            return default

        self._hidden = hidden = size("hidden_size", "n_embd", "d_model")
        self._layers = size("num_hidden_layers", "num_layers", "n_layer", "n_layers")
        self._vocabulary = size(*reversed(modelconfig.VOCABULARY_KEYS))
        self._heads = heads = size("num_attention_heads", "n_head", "n_heads")
        grouped = ["multi_query_group_num"] if settings.get("multi_query_attention") else []
        head = size("head_dim", "kv_channels", default=hidden // heads)
        self._query = heads * head
        self._key = size("num_key_value_heads", *grouped, default=heads) * head
        self._inner = size(
            "moe_intermediate_size",
            "intermediate_size",
            "ffn_hidden_size",
            "inner_hidden_size",
            default=4 * hidden,
        )
        self._experts = size("num_local_experts", "num_experts", "n_routed_experts", default=1)
        self._active = size("num_experts_per_tok", default=1)
        activation = modelconfig.lookup(settings, "hidden_act")
        self._gates = 2 if activation in ("silu", "swiglu") or "ffn_hidden_size" in settings else 1
        self._is_tied = modelconfig.lookup(settings, "tie_word_embeddings") is not False

    def counts(self, config: TrainConfig) -> ParameterCounts:
        shapes, embedding = self._matrices(), self._vocabulary * self._hidden
        attention, mlp = (
            sum(shapes[name][0] * shapes[name][1] for name in names)
            for names in (("qkv", "o"), ("gate_up", "down"))
        )
        base = self._layers * (attention + self._experts * mlp)
        base += embedding if self._is_tied else 2 * embedding
        if not config.is_lora:
            return ParameterCounts(base, base, embedding, embedding, 0)
        rank, adapted = self._lora(config)
        trained = self._layers * rank * sum(map(sum, adapted))
        largest = rank * max(map(max, adapted))
        return ParameterCounts(
            base + trained, trained, embedding, largest, base * config.bytes_per_value
        )

    def footprint(self, config: TrainConfig, length: int, counts: ParameterCounts) -> Footprint:
        width, tokens = config.bytes_per_value, config.per_device_train_batch_size * length
        # What a layer keeps for each token: its two norms' inputs in fp32, attention's inputs and
        # output, and the MLP's values before and after its activation.
        layer = 8 * self._hidden + 2 * width * (self._query + self._key)
        layer += width * (2 * self._gates - 1) * self._inner * self._active
        if not config.is_lora or config.stage == 3:  # the inputs of its matrices too
            layer += width * (2 * self._hidden + self._inner * self._active)
        if config.attn_implementation == "eager":
            layer += (4 + width) * self._heads * length
        if config.is_lora and config.stage < 3:
            layer += width * sum(inputs for inputs, _ in self._lora(config)[1])
        kept = self._layers * layer
        if config.gradient_checkpointing:
            kept = self._layers * width * self._hidden + layer
        gradient_width = width if config.stage else 4
        gradients = counts.trained * gradient_width
        # Nothing shows that its head is a plain product: so log-probabilities and two gradients.
        forward = MemorySplit(
            activations=tokens * kept,
            logits=12 * tokens * self._vocabulary,
            buffers=counts.trained * width if width < gradient_width else 0,
        )
        earlier = MemorySplit(gradients=gradients if config.gradient_accumulation_steps > 1 else 0)
        end = MemorySplit(gradients=gradients, activations=tokens * layer)
        return Footprint(highest([forward + earlier, end]), forward)

    def _matrices(self) -> dict[str, tuple[int, int]]:
        hidden, query, key, inner = self._hidden, self._query, self._key, self._inner
        return {
            "q": (hidden, query),
            "k": (hidden, key),
            "v": (hidden, key),
            "qkv": (hidden, query + 2 * key),
            "o": (query, hidden),
            "up": (hidden, inner),
            "gate_up": (hidden, self._gates * inner),
            "down": (inner, hidden),
        }

    def _lora(self, config: TrainConfig) -> tuple[int, list[tuple[int, int]]]:
        """Return the rank and the adapted shapes of a layer: all of them, for unknown names."""
        options, shapes = config.lora or {}, self._matrices()
        if config.continue_from:
            options = jsonfile.read(Path(config.continue_from, filenames.ADAPTER_CONFIG))
        targets = options.get("target_modules")
        if not isinstance(targets, list):
            targets = []
        named = [
            shapes[role]
            for target in targets
            for role, pattern in _NAMES.items()
            if re.fullmatch(pattern, str(target).rpartition(".")[2])
        ]
        every = [shapes[role] for role in ("qkv", "o", "gate_up", "down")]
        return int(options.get("r") or 16), named or every
