"""Where a model's parameters are in its files.

An adapter names modules as they are in memory. The files may spell them differently, split one
parameter over many tensors, or leave out a tied one. This module has what the files alone show;
`architecture` asks transformers for the rest.
"""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from ckpt.formats.jsonfile import Json
from ckpt.model import modelconfig

Shape = tuple[int, ...]
Shapes = Mapping[str, Shape]

# Model types whose layers are nn.Linear under the same names in memory and in the files, so that
# merging them need not wait for transformers to import. A test holds this against transformers.
PLAIN_MODEL_TYPES = frozenset(
    """
    cohere cohere2 gemma gemma2 gemma3_text glm glm4 granite llama mistral olmo olmo2 phi phi3
    qwen2 qwen3 smollm3 stablelm starcoder2
    """.split()
)

# Mixtures that are plain but for their experts, which are stored one by one and fused in memory:
# the stored name of the block, and of each expert's gate, up and down projection.
_QWEN_EXPERTS = ("mlp", "gate_proj", "up_proj", "down_proj")
MIXTURE_TYPES = {
    "mixtral": ("block_sparse_moe", "w1", "w3", "w2"),
    **dict.fromkeys(("deepseek_v3", "glm4_moe", "olmoe", "qwen2_moe", "qwen3_moe"), _QWEN_EXPERTS),
}

CONV1D_NAMES = ("c_attn", "c_fc", "c_proj", "q_attn")  # which some models give to nn.Linear too
_EMBEDDINGS = ("embed_tokens", "tok_embeddings", "word_embeddings", "wte", "embed_in")
_HEADS = ("lm_head", "output", "output_layer", "embed_out")


@dataclass(frozen=True)
class Piece:
    """Some rows of a parameter, or of one expert's matrix in it, within a stored tensor."""

    key: str
    expert: int
    rows: range
    offset: int  # the first row that they take up in the stored tensor, seen as a matrix
    transposed: bool = False


@dataclass(frozen=True)
class StoredParameter:
    """One parameter: either a stored tensor as it is, or pieces with their joint shape."""

    key: str | None = None
    pieces: tuple[Piece, ...] = ()
    shape: Shape = ()
    # True for GPT-2's Conv1D and for experts kept as (in, out). None where only files are known.
    inputs_first: bool | None = None
    unsupported: str | None = None  # how transformers rearranges it, if we cannot follow

    @property
    def stored_keys(self) -> set[str]:
        return {self.key} if self.key else {piece.key for piece in self.pieces}


@dataclass
class ParameterMap:
    shapes: Shapes
    model_class: str | None = None  # None where only the files are known
    stored_parameters: dict[str, StoredParameter] = field(default_factory=dict)  # by name in memory
    expected: dict[str, Shape] = field(default_factory=dict)  # the shape that each must have
    # Keys that the config ties together, owner first. The files need not hold them all.
    ties: list[tuple[str, ...]] = field(default_factory=list)
    optional: set[str] = field(default_factory=set)  # buffers and the like, which load if absent
    trunk: str = ""  # the prefix of everything but the head
    # The name in memory for one that another version of transformers, or a submodel, would use.
    translate: Callable[[str], str] = lambda name: name

    def find(self, name: str) -> StoredParameter | None:
        if name in self.stored_parameters:
            return self.stored_parameters[name]
        translated = self.stored_parameters.get(self.translate(name))
        if name in self.shapes:
            return translated if translated and translated.key == name else StoredParameter(name)
        return translated if translated and translated.key else None

    def used_keys(self) -> set[str]:
        return {
            key for stored_as in self.stored_parameters.values() for key in stored_as.stored_keys
        }

    def is_present(self, stored_as: StoredParameter) -> bool:
        """Whether the files hold it, if only through a tie."""
        tied = next((group for group in self.ties if stored_as.key in group), (stored_as.key,))
        return stored_as.key is None or any(key in self.shapes for key in tied)

    def faults(self) -> dict[str, Shape | None]:
        """What transformers would object to: names with their wrong shape, or None if missing."""
        faults: dict[str, Shape | None] = {}
        for name, shape in self.expected.items():
            stored_as = self.stored_parameters[name]
            stored = self.shapes.get(stored_as.key, shape) if stored_as.key else stored_as.shape
            if stored != shape:
                faults[name] = stored
            elif not self.is_present(stored_as) and name not in self.optional:
                faults[name] = None
        return faults


def plain(config: Json, shapes: Shapes, targets: Iterable[str]) -> ParameterMap | None:
    """The quick answer, for an adapter that stays within the layers of a well-known model."""
    kind = config.get("model_type")
    if "auto_map" in config or kind not in (*PLAIN_MODEL_TYPES, *MIXTURE_TYPES):
        return None
    stored = {key: StoredParameter(key, inputs_first=False) for key in shapes}
    if kind in MIXTURE_TYPES:
        stored = _with_fused_experts(stored, shapes, config, *MIXTURE_TYPES[kind])
    if all(name.startswith("model.layers.") and name in stored for name in targets):
        return ParameterMap(shapes, stored_parameters=stored)
    return None


def fused(groups: Sequence[Sequence[str]], shapes: Shapes) -> StoredParameter | None:
    """Experts as one parameter: such as every expert's gate, then every expert's up projection."""
    are_alike = len(set(map(len, groups))) == 1 and all(
        len(shapes[key]) == 2 and shapes[key] == shapes[group[0]]
        for group in groups
        for key in group
    )
    if not are_alike:
        return None
    pieces, start = [], 0
    for group in groups:
        span = range(start, start + shapes[group[0]][0])
        pieces += [Piece(key, expert, span, 0) for expert, key in enumerate(group)]
        start = span.stop
    return StoredParameter(None, tuple(pieces), (len(groups[0]), start, shapes[groups[0][0]][1]))


def _with_fused_experts(
    stored: dict[str, StoredParameter], shapes: Shapes, config: Json, block: str, *projections: str
) -> dict[str, StoredParameter]:
    """Name a mixture's tensors as transformers 5 does, in the layers that the config has."""
    pattern = re.compile(rf"(model\.layers\.[0-9]+)\.{block}\.experts\.[0-9]+\.(\w+)\.weight")
    experts: dict[str, Counter[str]] = defaultdict(Counter)
    renamed, depth = {}, config.get("num_hidden_layers")
    layers = set(map(str, range(min(depth, len(shapes))))) if type(depth) is int else set()
    for key, stored_as in stored.items():
        # DeepSeek and GLM store further layers, which only predict more tokens.
        if key.startswith("model.layers.") and key.split(".")[2] not in layers:
            continue
        if match := pattern.fullmatch(key):
            experts[match[1]][match[2]] += 1
        elif ".experts." not in key:
            renamed[key.replace(f".{block}.", ".mlp.")] = stored_as
    for layer, counts in experts.items():
        gate, up, down = (
            [f"{layer}.{block}.experts.{n}.{name}.weight" for n in range(max(counts.values()))]
            for name in projections
        )
        for name, groups in (("gate_up_proj", [gate, up]), ("down_proj", [down])):
            is_whole = all(key in shapes for group in groups for key in group)
            if parameter := is_whole and fused(groups, shapes):
                renamed[f"{layer}.mlp.experts.{name}"] = replace(parameter, inputs_first=False)
    return renamed


def from_files(config: Json, shapes: Shapes, targets: list[str]) -> Iterator[ParameterMap]:
    """Readings of a model that transformers does not have: by exact name, then by one prefix."""
    ties = _ties_by_name(config, shapes, targets)
    stored_parameters = {
        key: StoredParameter(key) for key in (*shapes, *(key for group in ties for key in group))
    }
    yield ParameterMap(shapes, stored_parameters=stored_parameters, ties=ties)

    def stripped(name: str) -> str:
        return name.removeprefix("transformer.").removeprefix("model.")

    yield ParameterMap(shapes, stored_parameters=stored_parameters, ties=ties, translate=stripped)
    roots = sorted({key.partition(".")[0] for key in shapes})
    fitting = [
        root for root in roots if all(f"{root}.{name}" in stored_parameters for name in targets)
    ]
    if len(fitting) == 1:  # with two towers that fit, it would be a guess
        yield ParameterMap(
            shapes,
            stored_parameters=stored_parameters,
            ties=ties,
            translate=lambda name: f"{fitting[0]}.{name}",
        )


def input_embeddings(shapes: Shapes) -> list[str]:
    return [key for key in shapes if _is_weight_of(key, _EMBEDDINGS) and len(shapes[key]) == 2]


def is_embedding_or_head(name: str) -> bool:
    return _is_weight_of(name, (*_EMBEDDINGS, "shared")) or is_head(name)


def is_head(name: str) -> bool:
    return _is_weight_of(name, _HEADS) and not any(part.isdigit() for part in name.split("."))


def _ties_by_name(config: Json, shapes: Shapes, targets: list[str]) -> list[tuple[str, ...]]:
    embeddings = input_embeddings(shapes)
    if modelconfig.lookup(config, "tie_word_embeddings") is False or len(embeddings) != 1:
        return []
    owner = embeddings[0]
    heads = [key for key in shapes if is_head(key) and shapes[key] == shapes[owner]]
    heads = heads or sorted({name for name in targets if is_head(name) and name not in shapes})
    if not heads and (modelconfig.architecture(config) or "").endswith(GENERATIVE):
        heads = [UNNAMED_HEAD]
    return [(owner, heads[0])] if len(heads) == 1 else []


GENERATIVE = ("CausalLM", "LMHeadModel", "ConditionalGeneration")
# A tied head that neither the files nor the adapter name. It can stay tied, but not be written.
UNNAMED_HEAD = "<output head>"


def _is_weight_of(key: str, modules: tuple[str, ...]) -> bool:
    parts = key.split(".")
    return len(parts) > 1 and parts[-1] == "weight" and parts[-2] in modules
