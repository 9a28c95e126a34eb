"""The footprint of a usual decoder of these sizes, for a model that cannot be traced."""

from __future__ import annotations

import math
import re
from pathlib import Path

from ckpt.formats import filenames, jsonfile
from ckpt.formats.jsonfile import Json
from ckpt.model import modelconfig
from ckpt_trainer.config.settings import TrainConfig
from ckpt_trainer.memory import flows
from ckpt_trainer.memory.flows import SetUp
from ckpt_trainer.memory.footprint import ParameterCounts
from ckpt_trainer.memory.timeline import GATHERED, Peak, Timeline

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
        shapes, embedding = self._matrices(), (self._vocabulary, self._hidden)
        mlp = [shapes["gate_up"], shapes["down"]] * self._experts
        every = [embedding, *[shapes["qkv"], shapes["o"], *mlp] * self._layers]
        every += [] if self._is_tied else [embedding]
        base, largest = sum(map(math.prod, every)), max(map(math.prod, every))
        if not config.is_lora:
            return ParameterCounts(base, largest, 0, tuple(every))
        rank, adapted = self._lora(config)
        factors = [(rank, size) for shape in adapted for size in shape] * self._layers
        whole = base + sum(map(math.prod, factors))
        counts = ParameterCounts(whole, largest, base * config.bytes_per_value, tuple(factors))
        rounded = [math.prod(shape) for shape in every if shape is not embedding]
        return counts.in_4_bits(rounded, config.bytes_per_value) if config.load_in_4bit else counts

    def passes(self, set_up: SetUp, length: int) -> list[Peak]:
        config, counts = set_up.config, set_up.counts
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
        timeline = Timeline()
        flow, gradient_width = flows.of(set_up, timeline), width if config.stage else 4
        is_second = config.gradient_accumulation_steps > 1 and not flow.takes_gradients
        if is_second:
            timeline.hold("gradients", gradient_width * counts.trained)
        forward = [
            timeline.hold("activations", tokens * kept),
            timeline.hold("buffers", counts.trained * width if width < gradient_width else 0),
            timeline.hold(GATHERED, counts.parameters * width if config.stage == 3 else 0),
        ]
        # Nothing shows that its head is a plain product: so log-probabilities and two gradients.
        timeline.free(timeline.hold("logits", 12 * tokens * self._vocabulary))
        for index, size in enumerate(reversed(counts.trained_sizes)):
            if not (is_second or flow.takes_gradients):
                timeline.hold("gradients", gradient_width * size)
            flow.on_gradient(size)
            if index == 1:  # from here on, what is freed outweighs what arrives
                for each in forward:
                    timeline.free(each)
                timeline.hold("activations", tokens * layer)
        flow.after_backward()
        return timeline.peaks([0])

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
