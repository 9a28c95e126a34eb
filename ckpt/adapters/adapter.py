"""An adapter's tensors, sorted by what they do and checked against its config."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from ckpt import wording
from ckpt.adapters.config import LoraConfig
from ckpt.adapters.methods import layers as method_layers
from ckpt.adapters.methods import table
from ckpt.adapters.methods.layers import MethodLayer
from ckpt.errors import CkptError
from ckpt.formats import filenames, keys, weights
from ckpt.formats.checksums import new_hash
from ckpt.formats.keys import Key, Role
from ckpt.formats.tensor import LazyTensor, Tensors
from ckpt.model.parameter_map import is_embedding_or_head
from ckpt.store.checkpoint import Checkpoint

_HEAD_MODULES = ("classifier", "classification_head", "score", "qa_outputs")
HEAD_TASKS = ("SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS")
Entry = tuple[Key, LazyTensor]


@dataclass(frozen=True)
class LoraLayer:
    """The LoRA of one layer or parameter: the update is scale * B @ A."""

    stem: str
    module: str
    parameter: str  # "weight", unless it adapts fused experts or attention
    a: LazyTensor
    b: LazyTensor
    rank: int
    scale: float
    is_embedding: bool = False
    magnitude: LazyTensor | None = None
    bias: LazyTensor | None = None

    @property
    def target(self) -> str:
        return f"{self.module}.{self.parameter}"

    @property
    def experts(self) -> int:
        return self.a.shape[0] // self.rank


@dataclass(frozen=True)
class FullTensor:
    """A tensor that takes the place of the base's."""

    stem: str
    target: str
    tensor: LazyTensor
    # A copy that only its own module uses. Otherwise it is the parameter that tied modules share.
    is_private: bool
    side_file: str | None = None


@dataclass(frozen=True)
class TokenRows:
    module: str
    indices: tuple[int, ...]
    rows: LazyTensor


@dataclass(frozen=True, eq=False)
class Adapter:
    name: str
    config: LoraConfig
    layers: tuple[LoraLayer, ...]
    saved: tuple[FullTensor, ...] = ()
    tokens: tuple[TokenRows, ...] = ()
    # Of a method other than LoRA: its layers, and the tensors that all of them use.
    method_layers: tuple[MethodLayer, ...] = ()
    shared: Tensors = field(default_factory=dict)

    @property
    def method(self) -> table.Method:
        return table.MERGED[self.config.method]

    @property
    def modules(self) -> list[str]:
        """The modules that have a layer of its method."""
        return [layer.module for layer in self.layers] + [m.module for m in self.method_layers]

    @property
    def beyond_lora(self) -> str | None:
        """Say why its effect is not a sum of low-rank updates on the base as it is."""
        if self.config.method != table.LORA:
            return f"is {self.method.name}, and not LoRA"
        if self.config.replicated_layers:
            return "uses layer replication, which changes the number of layers"
        if init := self.config.base_altering_init:
            return f"was initialised with {init}, which changes the base"
        return None

    def reconfigured(self, **changes: object) -> Adapter:
        return replace(self, config=LoraConfig({**self.config.raw, **changes}, self.config.source))

    @property
    def targets(self) -> list[str]:
        """The name of every tensor of the model that it changes."""
        return [
            *(saved.target for saved in self.saved),
            *(f"{tokens.module}.weight" for tokens in self.tokens),
            *(layer.target for layer in self.layers),
            *(layer.target for layer in self.method_layers),
        ]

    @property
    def head(self) -> list[FullTensor]:
        """The tensors of a task's head, such as a classifier's."""
        named = [saved for saved in self.saved if saved.target.partition(".")[0] in _HEAD_MODULES]
        # In a side file, such a name alone does not show that the model had a head.
        has_head = self.config.task_type in HEAD_TASKS or any(
            module.partition(".")[0] in _HEAD_MODULES for module in self.modules
        )
        return [saved for saved in named if saved.side_file is None or has_head]

    @property
    def targeted_modules(self) -> list[str]:
        """The modules that `target_modules` has to match, for PEFT to load their LoRA."""
        return [
            layer.module
            for layer in self.layers
            if layer.parameter not in self.config.targeted_parameters(layer.module)
            and not layer.stem.endswith(".base_layer.out_proj")  # nn.MultiheadAttention's own
        ] + [layer.module for layer in self.method_layers]

    @property
    def untargeted(self) -> list[str]:
        """The modules that have a LoRA, and that the config leaves out."""
        adds_tied = self.config.flag("ensure_weight_tying")
        return [
            module
            for module in self.targeted_modules
            if not self.config.adapts(module)
            and not (adds_tied and is_embedding_or_head(f"{module}.weight"))
        ]

    @cached_property
    def id(self) -> str:
        """A hash of what it does, which repaired keys or another file format do not change."""
        from ckpt.formats import values

        parts = [(saved.target, saved.tensor) for saved in self.saved]
        parts += [(f"{rows.module} {rows.indices}", rows.rows) for rows in self.tokens]
        for layer in self.layers:
            leaves = {"A": layer.a, "B": layer.b, "magnitude": layer.magnitude, "bias": layer.bias}
            parts += [(f"{layer.target} {layer.scale:.9g} {k}", t) for k, t in leaves.items() if t]
        for other in self.method_layers:
            parts += [(f"{other.module} {leaf}", t) for leaf, t in other.tensors.items()]
        parts += self.shared.items()
        digest = new_hash()
        for label, tensor in sorted(parts, key=lambda part: part[0]):
            digest.update(f"{label} {list(tensor.shape)}".encode(errors="backslashreplace"))
            for chunk in values.chunks(tensor):
                digest.update(chunk.data)
        return digest.hexdigest()


def config_of(checkpoint: Checkpoint) -> LoraConfig:
    if (dialect := checkpoint.dialect) and dialect.refusal:
        message = f"{checkpoint.name} is {dialect.name}, which ckpt cannot use: {dialect.refusal}."
        raise CkptError("adapter-unsupported", message, dialect.advice)
    if checkpoint.adapter_config is None:
        raise CkptError(
            "adapter-config-missing",
            f"{checkpoint.name} has no {filenames.ADAPTER_CONFIG}. The tensors show the rank and "
            "the targets, but not lora_alpha, which sets the strength of the update.",
            f"Copy the config from the run, or give its lora_alpha and its base: "
            f"{wording.command('recover', checkpoint.name, '--alpha', 'ALPHA', '--base', 'BASE')}",
        )
    return LoraConfig(checkpoint.adapter_config, str(checkpoint.folder / filenames.ADAPTER_CONFIG))


def read(
    checkpoint: Checkpoint,
    *,
    name: str | None = None,
    base_names: Collection[str] = (),
    with_sides: bool = True,
) -> Adapter:
    found = entries(checkpoint.name, checkpoint.tensors, name, base_names)
    config = config_of(checkpoint)
    config.check_mergeable()
    adapter = assemble(checkpoint.name, config, found)
    return with_side_files(adapter, checkpoint, name, base_names) if with_sides else adapter


def side_files(checkpoint: Checkpoint) -> list[Path]:
    """Files beside an adapter that may hold trained weights, and that PEFT would ignore."""
    if checkpoint.weights is None or not filenames.is_adapter_file(checkpoint.weights.name):
        return []
    folders = dict.fromkeys([checkpoint.folder, checkpoint.home, checkpoint.home / "extra_states"])
    found = [file for folder in folders if folder.is_dir() for file in sorted(folder.iterdir())]
    known = (filenames.is_hidden, filenames.is_training_state)
    return [
        file
        for file in found
        if filenames.may_hold_tensors(file.name)
        and not file.is_dir()
        and not any(test(file.name) for test in known)
        and (not filenames.is_model_weights(file.name) or _holds_only_a_head(file))
        and (file.parent.name == "extra_states" or not filenames.is_adapter_file(file.name))
    ]


def _holds_only_a_head(file: Path) -> bool:
    """TRL saves a value head under the name of a whole model's file."""
    try:
        names = weights.read_file(file) if file.name in weights.MODEL_FILES else {}
    except CkptError:
        return False  # a stale copy of the model need not be readable
    return bool(names) and all("v_head." in name for name in names)


def with_side_files(
    adapter: Adapter, checkpoint: Checkpoint, name: str | None, base_names: Collection[str]
) -> Adapter:
    for file in side_files(checkpoint):
        side = entries(str(file), weights.read_file(file), name, base_names)
        if any(key.is_leaf or key.role is Role.UNKNOWN for key, _ in side):
            message = f"{file} lies beside the adapter and holds a second adapter."
            raise CkptError("side-weights", message, "Move it out of the folder.")
        extra = [replace(saved, side_file=str(file)) for saved in _saved(adapter.config, side)]
        adapter = replace(adapter, saved=_without_repeats([*adapter.saved, *extra]))
    return adapter


def entries(
    source: str, tensors: Tensors, name: str | None = None, base_names: Collection[str] = ()
) -> list[Entry]:
    """The tensors of one adapter, for a file that may hold several by name."""
    parsed = keys.parse(tensors, base_names)
    names = sorted({key.adapter for key in parsed.values() if key.adapter})
    if len(names) > 1 and name not in names:
        message = f"{source} holds several adapters: {wording.some(names, 10)}."
        raise CkptError("ambiguous", message, f"Pick one, for example with --adapter {names[0]}.")
    wanted = (None, name if len(names) > 1 else next(iter(names), None))
    return [(key, tensors[raw]) for raw, key in parsed.items() if key.adapter in wanted]


def assemble(name: str, config: LoraConfig, found: list[Entry]) -> Adapter:
    if not found:
        raise empty(name)
    if config.method != table.LORA:
        return _of_another_method(name, config, found)
    if foreign := [key.stem for key, _ in found if key.role is Role.UNKNOWN]:
        message = f"{name} holds tensors that are no part of LoRA: {wording.some(foreign)}."
        raise CkptError("adapter-unsupported", message, "Load it with the code that trained it.")
    leaves = group_leaves(name, found)
    config.check_patterns(leaves)
    tokens = [
        _token_rows(config, stem, group.pop(Role.TOKENS))
        for stem, group in leaves.items()
        if Role.TOKENS in group
    ]
    layers = [_lora_layer(name, config, stem, leaves) for stem, group in leaves.items() if group]
    if not layers and not tokens:
        message = f"{name} holds {wording.count(len(found), 'tensor')}, and none is a LoRA weight."
        raise CkptError("adapter-empty", message, "Use another checkpoint of the run.")
    return Adapter(
        name, config, tuple(layers), _without_repeats(_saved(config, found)), tuple(tokens)
    )


def _of_another_method(name: str, config: LoraConfig, found: list[Entry]) -> Adapter:
    method = table.MERGED[config.method]
    parts = method_layers.sort(method, found)
    # AdaLoRA prunes some layers down to matrices without rows. ZeRO-3 leaves no shape at all.
    if valueless := [key.canonical for key, tensor in found if tensor.shape == (0,)]:
        raise zero_size_tensors(name, valueless)
    foreign = [key.canonical for key, _ in parts.rest if key.is_leaf or key.role is Role.UNKNOWN]
    if foreign or not parts.layers:
        raise CkptError(
            "adapter-config-mismatch",
            f"{config.source} describes {method.name}, and {name} holds other tensors, such as "
            f"{(foreign or [found[0][0].canonical])[0]}.",
            "Copy the right config from the run.",
        )
    config.check_patterns([layer.module for layer in parts.layers])
    saved = _saved(config, parts.rest)
    if not method.copies_modules:
        return Adapter(name, config, (), _without_repeats(saved), (), parts.layers, parts.shared)
    copies = [
        FullTensor(f"{layer.module}.{leaf}", f"{layer.module}.{leaf.partition('.')[2]}", t, True)
        for layer in parts.layers
        for leaf, t in layer.tensors.items()
    ]
    replaced = {copy.target for copy in copies}
    return Adapter(name, config, (), (*(s for s in saved if s.target not in replaced), *copies))


def empty(name: str) -> CkptError:
    return CkptError(
        "adapter-empty",
        f"The adapter file in {name} is empty: it holds no tensors, so PEFT would give the base "
        "model's answers. This happens when a script filters the state dict before PEFT does.",
        "Use a checkpoint of the run that has its weights. Without one, it cannot be recovered.",
    )


def zero_size_tensors(name: str, tensors: list[str]) -> CkptError:
    return CkptError(
        "tensor-zero-size",
        f"{wording.count(len(tensors), 'tensor')} in {name} hold no values, such as {tensors[0]}: "
        "they were saved under ZeRO-3 without gathering. Loading fails with a size mismatch.",
        "The values are only in the run's ZeRO shards (global_step*), which are not here. Without "
        "those, this cannot be recovered.",
    )


def group_leaves(name: str, found: list[Entry]) -> dict[str, dict[Role, LazyTensor]]:
    """The LoRA tensors of each layer, once they are known to be there and to be matrices."""
    leaves: dict[str, dict[Role, LazyTensor]] = defaultdict(dict)
    for key, tensor in found:
        if key.is_leaf and leaves[key.stem].setdefault(key.role, tensor) != tensor:
            message = f"{name} holds {key.canonical} twice, under different wrappers."
            raise CkptError("key-wrapper", message, "Save it again from one model.")
    factors = (Role.A, Role.B, Role.EMBEDDING_A, Role.EMBEDDING_B)
    if valueless := [key.canonical for key, tensor in found if tensor.elements == 0]:
        raise zero_size_tensors(name, valueless)
    if flat := [k.canonical for k, t in found if k.role in factors and len(t.shape) < 2]:
        raise CkptError(
            "tensor-flattened",
            f"{wording.count(len(flat), 'matrix', 'matrices')} in {name} have one dimension, such "
            f"as {flat[0]}: they are FSDP's flat slices. Loading fails with a size mismatch.",
            f"If they are whole, this restores them: {wording.command('recover', name)}",
        )
    lone = []
    for stem, group in leaves.items():
        needed = factors[2:] if group.keys() & set(factors[2:]) else factors[:2]
        if group.keys() != {Role.TOKENS}:
            lone += [f"{stem}.{role.value}" for role in needed if role not in group]
    if lone:
        raise CkptError(
            "tensor-missing",
            f"{name} lacks {wording.some(lone)}, the other half of a LoRA that it has. PEFT would "
            "fill the gap with untrained values.",
            "Use another checkpoint of the run.",
        )
    return leaves


def _lora_layer(
    name: str, config: LoraConfig, stem: str, leaves: dict[str, dict[Role, LazyTensor]]
) -> LoraLayer:
    group = leaves[stem]
    module = Key(Role.A, stem).target
    is_embedding = Role.EMBEDDING_A in group
    a = group[Role.EMBEDDING_A if is_embedding else Role.A]
    b = group[Role.EMBEDDING_B if is_embedding else Role.B]
    parameter, configured_as, factor = "weight", module, 1

    wrapped = config.targeted_parameters(module)
    depth = stem.removeprefix(module).count(".base_layer") if stem.startswith(module) else 0
    attention = stem.removesuffix(".base_layer.out_proj")
    if depth < len(wrapped):
        parameter = wrapped[-1 - depth]
        configured_as = f"{module}.{parameter}"
    elif f"{stem}.base_layer.out_proj" in leaves:  # nn.MultiheadAttention
        parameter = "in_proj_weight"
    elif attention != stem and attention in leaves:
        configured_as = attention
        factor = 2 if _applied_out_proj_twice(config) else 1

    def mismatch(reason: str) -> CkptError:
        return CkptError(
            "adapter-config-mismatch",
            f"{name} and its config disagree: {reason}. The config is probably another run's.",
            "Copy the right config from the run, or rebuild it with the run's lora_alpha: "
            + wording.command("recover", name, "--alpha", "ALPHA"),
        )

    rank, stored_rank = config.rank(configured_as), a.shape[0]
    if len(a.shape) > 2 and 0 < b.shape[1] < stored_rank == rank:
        message = f"{name} adapts {module}, a grouped convolution, whose update is not grouped."
        raise CkptError("adapter-unsupported", message, "Load it on top of the base with PEFT.")
    if b.shape[1] != stored_rank:
        raise mismatch(
            f"A and B of {module} are {wording.shape(a.shape)} and {wording.shape(b.shape)}"
        )
    if stored_rank % rank if depth < len(wrapped) else stored_rank != rank:
        raise mismatch(f"{module} has rank {stored_rank}, and the config says {rank}")
    if (Role.MAGNITUDE in group) != config.flag("use_dora"):
        has = "has" if Role.MAGNITUDE in group else "has no"
        raise mismatch(f"{module} {has} DoRA magnitudes, and use_dora is {config.flag('use_dora')}")
    if not all(tensor.dtype.is_plain_float for tensor in group.values()):
        message = (
            f"The LoRA of {module} in {name} is stored as {a.dtype.name}, not as plain floats."
        )
        raise CkptError("adapter-unsupported", message, "Use an unquantized copy of the adapter.")
    scale = factor * config.scale(configured_as)
    magnitude, bias = group.get(Role.MAGNITUDE), group.get(Role.B_BIAS)
    return LoraLayer(stem, module, parameter, a, b, rank, scale, is_embedding, magnitude, bias)


def _applied_out_proj_twice(config: LoraConfig) -> bool:
    """Whether that PEFT doubled attention's output: until 0.22, or 0.21.1 on its main branch."""
    from_main = "dev" in str(config.raw.get("peft_version"))
    return config.saved_before("0.21.1.dev0" if from_main else "0.22.0")


def _token_rows(config: LoraConfig, stem: str, rows: LazyTensor) -> TokenRows:
    module = Key(Role.TOKENS, stem).target
    indices = config.token_indices(module)
    if len(rows.shape) != 2 or not rows.shape[0] == len(indices) == len(set(indices)):
        raise CkptError(
            "adapter-config-mismatch",
            f"{config.source} lists {len(set(indices))} distinct trainable tokens for {module}, "
            f"and the stored rows are {wording.shape(rows.shape)}.",
            "Copy the right config from the run.",
        )
    return TokenRows(module, tuple(indices), rows)


def _saved(config: LoraConfig, found: list[Entry]) -> list[FullTensor]:
    return [
        FullTensor(
            key.stem,
            key.target,
            tensor,
            is_private=key.role is Role.TRAINED_COPY or config.is_saved_module(key.target),
        )
        for key, tensor in found
        if key.role in (Role.WHOLE, Role.TRAINED_COPY)
    ]


def _without_repeats(every: Iterable[FullTensor]) -> tuple[FullTensor, ...]:
    """Keep one of each tensor that is saved under two names. Raises if their values differ."""
    first: dict[str, FullTensor] = {}
    for saved in every:
        earlier = first.setdefault(saved.target, saved)
        if earlier is not saved:
            from ckpt.formats.values import same_values

            if not same_values(earlier.tensor, saved.tensor):
                where = saved.side_file or "the adapter file"
                message = f"{saved.target} is saved twice with different values, once in {where}."
                raise CkptError("side-weights", message, "Remove the copy that is out of date.")
    return tuple(first.values())


def identity(checkpoint: Checkpoint) -> str | None:
    """The adapter's id, or None for a variant that we cannot merge. Raises for a faulty one."""
    try:
        return read(checkpoint).id
    except CkptError as error:
        if error.code != "adapter-unsupported":
            raise
        return None
