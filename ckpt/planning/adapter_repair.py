"""From a damaged adapter, or a model with LoRA inside, to an adapter that PEFT loads."""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ckpt import wording
from ckpt.adapters import adapter, inferred, matching
from ckpt.adapters.adapter import Adapter, Entry, LoraLayer
from ckpt.adapters.config import LoraConfig
from ckpt.adapters.methods.layers import MethodLayer
from ckpt.adapters.methods.table import LORA
from ckpt.checks import continuation, models, stages
from ckpt.checks.adapters import untargeted
from ckpt.checks.guard import Guard, Report
from ckpt.checks.stages import LoadedAdapter
from ckpt.errors import CkptError
from ckpt.formats import filenames, keys, values, weights
from ckpt.formats.keys import FACTORS, FIRST_FACTORS, Role, has_lora_inside
from ckpt.formats.paths import PathLike
from ckpt.formats.tensor import LazyTensor, Tensors
from ckpt.model import parameter_map
from ckpt.model.draft import Draft
from ckpt.planning.adapter_files import exact_targets
from ckpt.planning.apply import apply_stages
from ckpt.planning.options import ReadOptions
from ckpt.store import fingerprint, locate
from ckpt.store.checkpoint import Checkpoint
from ckpt.store.manifest import Lineage


def open_adapters(
    specs: Sequence[PathLike | None], verb: str, read: ReadOptions
) -> list[Checkpoint]:
    name = read.adapter_name
    return [locate.checkpoint(spec, verb, adapter=name, prefer_adapter=True) for spec in specs]


def usable_source(source: Checkpoint, read: ReadOptions) -> Checkpoint:
    """Stop at what no repair can mend. Returns the checkpoint whose weights to read."""
    if source.kind == "adapter":
        source = _with_usable_weights(source, read.guard.report)
    read.guard.check_adapter(source, read.adapter_name)
    return source


def read_stages(
    sources: Sequence[Checkpoint], base: Draft | None, read: ReadOptions
) -> list[LoadedAdapter]:
    """Usable adapters, repaired and with their side files."""
    loaded: list[LoadedAdapter] = []
    changed, base_names = read.guard.report.changed, base.recipes if base else ()
    for source in sources:
        # Only the first was trained on the base as it is.
        repaired = repair(source, None if loaded else base, read)
        if repaired.config.base_altering_init and "adapter-alters-base" in read.guard.allow:
            read.guard.report.assumed.append(
                f"The base is the residual that {repaired.config.base_altering_init} left."
            )
            repaired = repaired.reconfigured(init_lora_weights=True)
        files, kept = adapter.side_files(source), list[Path]()
        if "side-weights" not in read.guard.allow or read.keeps_side_weights:
            repaired = adapter.with_side_files(repaired, source, read.adapter_name, base_names)
        elif files:
            changed.append(f"Left out, as allowed: {wording.some(files)}.")
        if read.keeps_side_weights:
            repaired, kept = _without_unplaced(repaired, base)
            changed += [f"Kept {file} as it is: the base has no place for it." for file in kept]
        if taken := dict.fromkeys(saved.side_file for saved in repaired.saved if saved.side_file):
            changed.append(f"Also took the weights in {wording.some(taken)}.")
        loaded.append(LoadedAdapter(source, repaired, tuple(kept)))
    return loaded


def _without_unplaced(whole: Adapter, base: Draft | None) -> tuple[Adapter, list[Path]]:
    """Take out the tensors of side files that the base has no place for, and name their files."""
    of_sides = [saved for saved in whole.saved if saved.side_file]
    unplaced = matching.nearest(base.copy(), whole)[1] if base and of_sides else None
    out = [saved for saved in of_sides if unplaced is None or saved.target in unplaced]
    files = list(dict.fromkeys(Path(str(saved.side_file)) for saved in out))
    return replace(whole, saved=tuple(s for s in whole.saved if s not in out)), files


def complete_stages(
    loaded: Sequence[LoadedAdapter], base: Checkpoint | None, held: Lineage | None, guard: Guard
) -> list[LoadedAdapter]:
    """Add the earlier stages that the base lacks, and check that all of them belong on it."""
    complete = stages.with_ancestors(loaded, held)
    guard.report.changed += [
        f"The earlier stage {each.stage.name} comes first, from its copy in {each.checkpoint.name}."
        for each in complete
        if each not in loaded
    ]
    if complete:
        guard.raise_if_blocking(stages.check(complete, base, held))
        guard.raise_if_blocking(continuation.check(complete))
    return complete


def _with_usable_weights(source: Checkpoint, report: Report) -> Checkpoint:
    """Where the adapter file lacks its values, take the state dict or the shards beside it."""
    if source.is_sharded or _has_values(source):
        return source
    file = weights.standard(source.folder, weights.MODEL_FILES)
    if file and file != source.weights and _has_values(whole := replace(source, weights=file)):
        report.found.append(f"{source.weights} lacks its values, and {file} has the LoRA.")
        return whole
    if source.shard_folders and not source.training:
        shards = source.as_sharded()
        report.found.append(
            f"{source.weights} lacks its values, so they come from the shards in {shards.weights}."
        )
        return shards
    return source


def _has_values(checkpoint: Checkpoint) -> bool:
    try:
        tensors = checkpoint.tensors
    except CkptError as error:
        return error.code != "file-empty"  # other damage is reported as what it is
    parsed = keys.parse(tensors)
    factors = [tensors[name] for name, key in parsed.items() if key.role in FACTORS]
    is_other_method = (
        bool(tensors)
        and not factors
        and filenames.is_adapter_file(str(checkpoint.weights and checkpoint.weights.name))
    )
    is_whole = all(t.elements for t in tensors.values()) and all(len(t.shape) > 1 for t in factors)
    return is_whole and (bool(factors) or is_other_method)


def repair(source: Checkpoint, base: Draft | None, read: ReadOptions) -> Adapter:
    report, alpha, base_names = read.guard.report, read.alpha, base.recipes if base else ()
    found = adapter.entries(source.name, source.tensors, read.adapter_name, base_names)
    if not found:
        raise adapter.empty(source.name)
    config = adapter.config_of(source) if source.adapter_config is not None else None
    if config:
        config.check_mergeable()
    if config and config.method != LORA and alpha is not None:
        message = f"--alpha is for LoRA, and {source.name} is {config.method}."
        raise CkptError("wrong-kind", message, "Leave --alpha out.")
    flat = [
        key
        for key, tensor in found
        if key.role in FACTORS and len(tensor.shape) == 1 and tensor.elements
    ]
    if flat and config:
        config.check_patterns([key.target for key in flat])
        found = [(key, _unflattened(source.name, key, tensor, config)) for key, tensor in found]
    is_state_dict = has_lora_inside(source.tensors)
    described = [(key, t) for key, t in found if not (is_state_dict and key.role is Role.WHOLE)]
    repaired = adapter.assemble(
        source.name, _config(source, described, config, alpha, report), found
    )

    if any(key.tower for key, _ in found):
        repaired = with_exact_targets(repaired)
        report.assumed.append(
            f"{found[0][0].tower} is a part of the base, and not an outer wrapper."
        )
    if skipped := repaired.untargeted:
        if not read.widens_targets:
            read.guard.raise_if_blocking(untargeted(repaired, (key for key, _ in found)))
        report.changed.append(
            f"The config of {source.name} did not target {wording.some(skipped)}, so PEFT would "
            "skip those tensors. They are kept, with the config's lora_alpha."
        )
    whole_names = {saved.target for saved in repaired.saved}
    numbered = [m.target for m in repaired.method_layers if re.search(r"\.[0-9]+\.", m.module)]
    if is_state_dict or whole_names.intersection(numbered):
        repaired = without_frozen(repaired, source, base, report)
    if flat:
        _prove_whole(repaired, base)
        report.changed.append(
            f"Restored the shapes of {wording.count(len(flat), 'flattened tensor')}."
        )
    return repaired


def with_exact_targets(repaired: Adapter) -> Adapter:
    """Name each module in full: short names for one tower would also match in another."""
    return repaired.reconfigured(**exact_targets(repaired))


def without_frozen(
    whole: Adapter, source: Checkpoint, base: Draft | None, report: Report
) -> Adapter:
    """Keep of a whole state dict what training changed."""
    config, adapted = whole.config, set(whole.modules)
    shards = source.shards if source.is_sharded else None
    if base is not None:
        kept = _differing(whole, base)
    elif shards and shards.trained:
        kept = _in_the_optimizer(whole, {shards.tensors[name] for name in shards.trained})
    else:
        biases = config.raw.get("bias")
        kept = [
            saved
            for saved in whole.saved
            if saved.is_private
            or (
                saved.target.endswith(".bias")
                and (biases == "all" or (biases == "lora_only" and "base_layer" in saved.stem))
            )
        ]
        report.assumed.append(
            "Only the LoRA and the modules that PEFT copied were trained. With --base, every other "
            "tensor is compared, and kept if it differs."
        )
    report.changed.append(
        f"Left out {wording.count(len(whole.saved) - len(kept), 'frozen tensor')} of the base."
    )
    shared = [saved for saved in kept if not saved.is_private]
    settings = inferred.saved_settings(
        [keys.Key(Role.WHOLE, saved.stem) for saved in shared], adapted
    )
    if shared:
        report.found.append(f"Also trained, and kept: {wording.some(s.target for s in shared)}.")
    modules = sorted({*config.modules_to_save, *(settings["modules_to_save"] or ())})
    bias = (
        config.raw.get("bias") if config.raw.get("bias") not in (None, "none") else settings["bias"]
    )
    return replace(whole, saved=tuple(kept)).reconfigured(
        modules_to_save=modules or None, bias=bias
    )


def _differing(whole: Adapter, base: Draft) -> list[adapter.FullTensor]:
    copies = tuple(saved for saved in whole.saved if saved.is_private)
    parameters = matching.match(base, replace(whole, saved=copies))
    originals: Tensors = {key: recipe.source for key, recipe in base.recipes.items()}
    changed = set()
    for saved in whole.saved:
        stored_as = parameters.find(saved.target)
        tied = next(
            (group for group in parameters.ties if stored_as and stored_as.key in group), ()
        )
        candidates = (
            stored_as.key if stored_as else None,
            *tied,
            *_tied_by_default(saved.target, originals),
        )
        original = next((originals[key] for key in candidates if key and key in originals), None)
        if models.is_quantized({saved.target: saved.tensor}):
            continue
        if original is None:
            # What the base lacks is new, unless it is a buffer or the files hold it in pieces.
            is_new = saved.target.endswith((".weight", ".bias")) and len(saved.tensor.shape) < 4
            if is_new and not (stored_as and stored_as.pieces):
                changed.add(saved.target)
        elif not _same_after_cast(original, saved.tensor):
            changed.add(saved.target)
    if moved := _under_the_lora(whole, changed):
        raise CkptError(
            "base-mismatch",
            f"The frozen weights in {whole.name} are not those of {base.name}: "
            f"{wording.some(moved)}.",
            "Give the model that it was trained on with --base.",
        )
    return _whole_modules(whole, changed)


def _in_the_optimizer(whole: Adapter, trained: set[LazyTensor]) -> list[adapter.FullTensor]:
    shared = [saved for saved in whole.saved if not saved.is_private]
    changed = {saved.target for saved in shared if saved.tensor in trained}
    # An optimizer knows tied weights by one name, and DCP stores them under both.
    ends = [saved for saved in shared if parameter_map.is_embedding_or_head(saved.target)]
    for one, other in itertools.permutations(ends, 2):
        if one.tensor in trained and values.same_values(one.tensor, other.tensor):
            changed.add(other.target)
    if moved := _under_the_lora(whole, changed):
        raise CkptError(
            "wrong-kind",
            f"{whole.name} also trained the weights under its LoRA: {wording.some(moved)}.",
            "Ask for the whole model, with --as model.",
        )
    return _whole_modules(whole, changed)


def _under_the_lora(whole: Adapter, changed: set[str]) -> list[str]:
    layers: list[LoraLayer | MethodLayer] = [*whole.layers, *whole.method_layers]
    wrapped = [layer.target for layer in layers if layer.target in changed]
    return [name for name in wrapped if not parameter_map.is_embedding_or_head(name)]


def _whole_modules(whole: Adapter, changed: set[str]) -> list[adapter.FullTensor]:
    """Widen the changed tensors to their modules, which PEFT restores only whole."""
    modules = {name.rpartition(".")[0] for name in changed if name.endswith(".weight")}
    return [
        saved
        for saved in whole.saved
        if saved.is_private or saved.target in changed or saved.target.rpartition(".")[0] in modules
    ]


def _tied_by_default(name: str, originals: Tensors) -> list[str]:
    shapes = (
        {key: tensor.shape for key, tensor in originals.items()}
        if parameter_map.is_head(name)
        else {}
    )
    return parameter_map.input_embeddings(shapes)


def _same_after_cast(first: LazyTensor, second: LazyTensor) -> bool:
    if first.dtype == second.dtype or first.shape != second.shape:
        return values.same_values(first, second)
    pieces = zip(values.chunks(first), values.chunks(second), strict=True)
    return all(fingerprint.agree(one, other).all() for one, other in pieces)


def _config(
    source: Checkpoint,
    found: list[Entry],
    config: LoraConfig | None,
    alpha: float | None,
    report: Report,
) -> LoraConfig:
    """The config as it is, with another alpha, or rebuilt from the tensors."""
    if config and config.method != LORA:
        return config
    adapter.group_leaves(source.name, found)
    if config is None and alpha is None:
        return adapter.config_of(source)  # which says that it is missing, and how to go on
    if config is not None:
        trial = (
            config
            if alpha is None
            else LoraConfig({**config.raw, "lora_alpha": alpha}, config.source)
        )
        try:
            layers = adapter.assemble(source.name, trial, found).layers
        except CkptError as error:
            if alpha is None or error.code != "adapter-config-mismatch":
                raise
            report.found.append(error.message)
        else:
            if any(layer.scale == 0 for layer in layers):
                message = (
                    f"{config.source} has a lora_alpha of 0, which scales the update to nothing."
                )
                command = wording.command("recover", source.name, "--alpha", "ALPHA")
                raise CkptError(
                    "adapter-config-mismatch", message, f"Give the run's own: {command}"
                )
            if alpha is not None:
                report.changed.append(
                    f"Set lora_alpha to {alpha:g}, from {config.raw.get('lora_alpha')}."
                )
            return trial
    assert alpha is not None
    kept = (
        {k: config.raw.get(k) for k in ("base_model_name_or_path", "task_type")} if config else {}
    )
    if config is None:
        report.found.append(f"{source.name} has no adapter_config.json.")
    rebuilt = inferred.config_for(source.name, found, lambda *_: alpha, **kept)
    report.changed.append(
        f"Rebuilt adapter_config.json from the tensors: rank {rebuilt.raw['r']}, "
        f"{wording.count(len(rebuilt.raw['target_modules']), 'module')}, and alpha {alpha:g} as "
        "given."
    )
    report.assumed.append(
        "The scale is alpha / rank, and the initialisation left the base as it was."
    )
    return rebuilt


def _unflattened(name: str, key: keys.Key, tensor: LazyTensor, config: LoraConfig) -> LazyTensor:
    if key.role not in FACTORS or len(tensor.shape) != 1 or not tensor.elements:
        return tensor
    rank = config.rank(key.target)
    if tensor.elements % rank:
        raise _only_a_slice(name, f"{key.canonical} has {tensor.elements:,} values, at rank {rank}")
    other = tensor.elements // rank
    return (
        tensor.reshaped(rank, other) if key.role in FIRST_FACTORS else tensor.reshaped(other, rank)
    )


def _prove_whole(restored: Adapter, base: Draft | None) -> None:
    """Raise unless the base shows that flat tensors were whole, and not one rank's share."""
    if base is None:
        raise CkptError(
            "tensor-flattened",
            f"The tensors in {restored.name} are flat, and only the base's shapes can show "
            "whether they are whole.",
            wording.command("recover", restored.name, "--base", "BASE"),
        )
    try:
        apply_stages(base, [restored])
    except CkptError as error:
        if error.code != "base-mismatch":
            raise
        raise _only_a_slice(restored.name, f"they do not fill the shapes of {base.name}") from None


def _only_a_slice(name: str, evidence: str) -> CkptError:
    return CkptError(
        "tensor-flattened",
        f"{name} holds only one rank's slices of its tensors ({evidence}), so it cannot be "
        "recovered.",
        "The other ranks' values are only in the run's sharded checkpoint, if there is one.",
    )
