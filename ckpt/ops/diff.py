"""`ckpt diff`: how two checkpoints differ, streamed."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from ckpt import wording
from ckpt.adapters import adapter as lora_adapter
from ckpt.adapters import factors
from ckpt.adapters.adapter import Adapter
from ckpt.adapters.methods.table import LORA
from ckpt.checks import quantized
from ckpt.engine.devices import Cpu
from ckpt.errors import CkptError
from ckpt.formats import keys, values
from ckpt.formats.paths import PathLike
from ckpt.formats.tensor import LazyTensor, Tensors
from ckpt.ops import audit
from ckpt.ops.audit import Audit
from ckpt.ops.live import watching_inputs
from ckpt.store import locate
from ckpt.store.checkpoint import Checkpoint

_LAYER = re.compile(r".*?\.[0-9]+(?=\.)")
_SECRET = re.compile(r"(?:hub|hf|auth|access|api)_?(?:token|key)$|^token$|password|secret")


@dataclass(frozen=True)
class Change:
    """For a tensor, a layer or the whole."""

    name: str
    distance: float  # the norm of the difference
    relative: float | None  # over the norm of the first; None where that is zero


@dataclass(frozen=True)
class ConfigChange:
    key: str
    first: Any
    second: Any


@dataclass(frozen=True)
class Difference:
    """Between adapters, a LoRA module counts as one tensor: its effective update."""

    first: str
    second: str
    kind: Literal["models", "adapters", "audit"]
    compared: int = 0
    added: tuple[str, ...] = ()
    removed: tuple[str, ...] = ()
    reshaped: tuple[str, ...] = ()
    retyped: tuple[str, ...] = ()
    changed: tuple[Change, ...] = ()
    layers: tuple[Change, ...] = ()
    total: Change | None = None
    config: tuple[ConfigChange, ...] = ()
    audit: Audit | None = None
    notes: tuple[str, ...] = ()


@watching_inputs
def diff(
    first: PathLike,
    second: PathLike,
    *,
    with_adapters: Sequence[PathLike] = (),
    adapter_name: str | None = None,
) -> Difference:
    """Compare two models, or two adapters. With `with_adapters`, audit `second` as their merge."""
    one, other = (locate.checkpoint(spec, "diff", adapter=adapter_name) for spec in (first, second))
    notes = (*one.notes, *other.notes)
    if with_adapters:
        specs = (
            [with_adapters]
            if isinstance(with_adapters, str) or not isinstance(with_adapters, Sequence)
            else with_adapters
        )
        sources = [
            locate.checkpoint(s, "diff", adapter=adapter_name, prefer_adapter=True) for s in specs
        ]
        checked = audit.audit(one, other, sources, adapter_name)
        notes += tuple(note for source in sources for note in source.notes)
        return Difference(
            one.name, other.name, "audit", checked.tensors, audit=checked, notes=notes
        )
    if (one.kind == "adapter") != (other.kind == "adapter") and one.weights and other.weights:
        model, adapter = (other, one) if one.kind == "adapter" else (one, other)
        command = wording.command("diff", model.name, "MERGED", "--with", adapter.name)
        message = f"{adapter.name} is an adapter and {model.name} is a model."
        raise CkptError(
            "wrong-kind", message, f"Compare two of a kind, or audit a merge: {command}"
        )

    sums: dict[str, tuple[float, float]] = {}  # squared norms: of the difference, of the first
    added, removed, reshaped = set[str](), set[str](), set[str]()
    adapters = _as_adapters(one, other, adapter_name)
    if adapters:
        ours, theirs = (_other_tensors(adapter) for adapter in adapters)
        _compare_updates(*adapters, sums, added, removed, reshaped)
    else:
        (ours, our_notes), (theirs, their_notes) = map(quantized.comparable, (one, other))
        ours, theirs = _aligned(_plain(ours), _plain(theirs))
        notes += (*our_notes, *their_notes)
        if one.kind == "adapter":
            notes += ("Compared tensor by tensor: these are not both plain LoRA.",)
    shared = [name for name in ours if name in theirs and ours[name].shape == theirs[name].shape]
    with ThreadPoolExecutor(Cpu().workers) as pool:
        sums.update(
            zip(shared, pool.map(lambda n: _squares(ours[n], theirs[n]), shared), strict=True)
        )
    reshaped |= (ours.keys() & theirs.keys()) - set(shared)

    by_layer = defaultdict(list)
    for name in _in_order(sums):
        layer = _LAYER.match(name)
        by_layer[layer[0] if layer else name].append(sums[name])
    configs = [(c.adapter_config if c.kind == "adapter" else c.config) or {} for c in (one, other)]
    return Difference(
        first=one.name,
        second=other.name,
        kind="adapters" if one.kind == "adapter" else "models",
        compared=len(sums),
        added=_in_order(added | _only_in(theirs, ours)),
        removed=_in_order(removed | _only_in(ours, theirs)),
        reshaped=_in_order(reshaped),
        retyped=_in_order({name for name in shared if ours[name].dtype != theirs[name].dtype}),
        changed=tuple(
            _change(name, [sums[name]])
            for name in _in_order(sums.keys() - added - removed)
            if sums[name][0]
        ),
        layers=tuple(_change(layer, parts) for layer, parts in by_layer.items()),
        total=_change("all", list(sums.values())),
        config=tuple(_config_changes(configs[0], configs[1])),
        notes=notes,
    )


def _as_adapters(
    one: Checkpoint, other: Checkpoint, name: str | None
) -> tuple[Adapter, Adapter] | None:
    if one.kind != "adapter":
        return None
    try:
        first, second = lora_adapter.read(one, name=name), lora_adapter.read(other, name=name)
        return (first, second) if first.config.method == second.config.method == LORA else None
    except CkptError as error:
        if error.code not in ("adapter-unsupported", "adapter-config-missing"):
            raise
        return None


def _compare_updates(
    first: Adapter,
    second: Adapter,
    sums: dict[str, tuple[float, float]],
    added: set[str],
    removed: set[str],
    reshaped: set[str],
) -> None:
    ours, theirs = ({f"{p.target} (update)": p for p in each.layers} for each in (first, second))
    for name in ours.keys() | theirs.keys():
        # A module without a LoRA has an update of zero, so it counts in the totals too.
        if name not in ours:
            added.add(name)
            sums[name] = factors.norm([theirs[name]]) ** 2, 0.0
        elif name not in theirs:
            removed.add(name)
            sums[name] = (factors.norm([ours[name]]) ** 2,) * 2
        elif not factors.fit_together(ours[name], theirs[name]):
            reshaped.add(name)
        else:
            size, distance = factors.norm([ours[name]]), factors.distance(ours[name], theirs[name])
            # Factors in fp32 cannot express one update in two ways any closer than this.
            sums[name] = 0.0 if distance <= 1e-6 * size else distance**2, size**2


def _other_tensors(adapter: Adapter) -> Tensors:
    tensors = {saved.target: saved.tensor for saved in adapter.saved}
    tensors.update({f"{rows.module} (trained tokens)": rows.rows for rows in adapter.tokens})
    for layer in adapter.layers:
        extras = {"DoRA magnitudes": layer.magnitude, "LoRA bias": layer.bias}
        tensors.update({f"{layer.module}.({label})": t for label, t in extras.items() if t})
    return tensors


def _plain(tensors: Tensors) -> dict[str, LazyTensor]:
    """The tensors under names without wrappers, as far as those stay distinct."""
    parsed = keys.parse(tensors)
    names = {n: f"{k.target}.{k.role.value}" if k.is_leaf else k.target for n, k in parsed.items()}
    if len(set(names.values())) < len(names):
        return dict(tensors)
    return {names[name]: tensor for name, tensor in tensors.items()}


def _aligned(ours: Tensors, theirs: Tensors) -> tuple[Tensors, Tensors]:
    """Give both the trunk's prefix, where only one was saved with it."""
    if ours.keys() & theirs.keys():
        return ours, theirs
    for bare, full in ((ours, theirs), (theirs, ours)):
        for prefix in {name.partition(".")[0] + "." for name in full}:
            if any(prefix + name in full for name in bare):
                renamed = {prefix + name: tensor for name, tensor in bare.items()}
                return (renamed, theirs) if bare is ours else (ours, renamed)
    return ours, theirs


def _only_in(these: Tensors, those: Tensors) -> set[str]:
    """The names that only one side has, except a tied weight's second, which a `.bin` stores."""
    shared = {tensor for name, tensor in these.items() if name in those}
    return {name for name, tensor in these.items() if name not in those and tensor not in shared}


def _squares(first: LazyTensor, second: LazyTensor) -> tuple[float, float]:
    """The squared norms of the difference, and of the first."""
    if min(first.dtype.bits, second.dtype.bits) < 8:
        return 0.0 if values.same_values(first, second) else math.nan, 0.0
    distance = size = 0.0
    with np.errstate(all="ignore"):
        for one, other in zip(values.exact_chunks(first), values.exact_chunks(second), strict=True):
            gap = values.gap(one, other)
            one = one.astype(np.result_type(one, np.float32), copy=False)
            apart, whole = (float(abs(np.einsum("i,i", v, v.conj()))) for v in (gap, one))
            # A mask's -inf, or squares that fp32 cannot hold.
            if not math.isfinite(apart + whole) or (not apart and gap.any()):
                same = (
                    (gap == 0)
                    | (np.isnan(one) & np.isnan(other))
                    | (np.isinf(one) & (one == other))
                )
                apart = float(np.square(abs(np.where(same, 0, gap)), dtype=np.float64).sum())
                whole = float(np.square(abs(one[np.isfinite(one)]), dtype=np.float64).sum())
            distance, size = distance + apart, size + whole
    return distance, size


def _change(name: str, parts: list[tuple[float, float]]) -> Change:
    distance, size = (math.sqrt(sum(part[side] for part in parts)) for side in (0, 1))
    return Change(name, distance, distance / size if size else None)


def _in_order(names: Mapping[str, object] | set[str]) -> tuple[str, ...]:
    return tuple(sorted(names, key=wording.natural_order))


def _config_changes(
    first: Mapping[str, Any], second: Mapping[str, Any], prefix: str = ""
) -> Iterator[ConfigChange]:
    for key in sorted(first.keys() | second.keys()):
        one, other = first.get(key), second.get(key)
        if (
            key in ("target_modules", "modules_to_save")
            and isinstance(one, list)
            and isinstance(other, list)
        ):
            one, other = sorted(one, key=str), sorted(other, key=str)  # PEFT saves a set
        if isinstance(one, dict) or isinstance(other, dict):
            sides = [side if isinstance(side, dict) else {} for side in (one, other)]
            yield from _config_changes(sides[0], sides[1], f"{prefix}{key}.")
        elif one != other and not _SECRET.search(key):
            yield ConfigChange(prefix + key, one, other)
