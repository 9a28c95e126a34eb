"""`ckpt.json`: what a folder that we wrote holds, and where it came from."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path, PureWindowsPath

from ckpt.errors import CkptError
from ckpt.formats import filenames, hub, jsonfile, weights
from ckpt.formats.checksums import HASH_ALGORITHM, new_hash
from ckpt.formats.jsonfile import Json

FORMAT = 2  # the newest that we read. A manifest has the oldest one that can say what it holds.


@dataclass(frozen=True)
class FileRecord:
    size: int
    hash: str


@dataclass(frozen=True)
class Quantization:
    """How bitsandbytes rounded the model under an adapter, as it was loaded for training.

    A model that was stored in 4 bits, and loaded as it is, has no such record.
    """

    type: str  # "nf4" or "fp4"
    block_size: int  # how many values share a scale
    double_quantization: bool  # whether the scales were rounded to 8 bits in turn
    dtype: str  # such as "bfloat16": a matrix was cast to it before, and decoded to it after
    matrices: tuple[str, ...]  # the rounded tensors, by their names in the base's files
    transposed: tuple[str, ...] = ()  # those of them whose blocks run down the columns (GPT-2)


@dataclass(frozen=True)
class Stage:
    """One adapter in a lineage."""

    id: str
    name: str
    step: int | None = None
    continues: tuple[str, ...] = ()  # the ids of earlier states of this same adapter
    members: tuple[Stage, ...] = ()  # of a stack or a blend
    run: str | None = None  # the id of the run of ours that trained it
    quantization: Quantization | None = None  # of the base with all earlier stages merged in
    weight: float | None = None  # as a member of a blend

    def parts(self) -> list[Stage]:
        """The trained adapters that this stands for. A blend stands for none of its members."""
        stacked = (member for member in self.members if member.weight is None)
        return [part for member in stacked for part in member.parts()] or [self]


def ids_of(stages: Iterable[Stage]) -> set[str]:
    """The ids of these stages, and of the trained adapters that they stand for."""
    return {part.id for stage in stages for part in (stage, *stage.parts())}


@dataclass(frozen=True)
class Root:
    """The base that a lineage starts from."""

    name: str | None = None
    revision: str | None = None
    fingerprint: Json | None = None
    members: tuple[Stage, ...] = ()  # the models that it is a blend of


@dataclass(frozen=True)
class Lineage:
    """A base and the adapters on it, in order. An adapter's own lineage ends with itself."""

    base: Root = Root()
    adapters: tuple[Stage, ...] = ()

    def then(self, *stages: Stage) -> Lineage:
        return Lineage(self.base, (*self.adapters, *stages))

    def without_folders(self) -> Lineage:
        """Cut each path down to its own name, for a manifest that may be uploaded."""

        def cut(stage: Stage) -> Stage:
            members = tuple(map(cut, stage.members))
            return replace(stage, name=_own_name(stage.name), members=members)

        name = self.base.name and _own_name(self.base.name)
        base = replace(self.base, name=name, members=tuple(map(cut, self.base.members)))
        return Lineage(base, tuple(map(cut, self.adapters)))


@dataclass(frozen=True)
class Training:
    """Where a checkpoint of our own trainer stands in its run."""

    run: str
    step: int
    total_steps: int
    samples: int  # the cursor: how many have been trained on, over all epochs
    total_samples: int
    warmup_samples: int
    tokens: int
    world_size: int
    threads: int  # a CPU's sums depend on how many threads share them
    start: Root  # the model that was loaded, before any earlier stages were merged into it
    data: str  # a hash of the tokenized training samples
    folder: str  # where the run was, to find its inputs again if all of them move together
    config: Json
    metrics: dict[str, float]

    @property
    def is_finished(self) -> bool:
        return self.samples >= self.total_samples


@dataclass(frozen=True)
class Foreign:
    """Marks another trainer's checkpoint, to which our callback added only the manifest."""

    run: str
    parameter_names: tuple[tuple[str, ...], ...]  # in the optimizer's groups and order


@dataclass(frozen=True)
class Manifest:
    kind: str
    lineage: Lineage = Lineage()
    files: dict[str, FileRecord] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=dict)
    training: Training | None = None
    foreign: Foreign | None = None

    def differing(self, folder: Path, hashes: Mapping[Path, str | None]) -> list[Path]:
        """Those of these files that are listed with another hash."""
        listed = {folder / name: record.hash for name, record in self.files.items()}
        return [path for path, found in hashes.items() if listed.get(path, found) != found]

    @property
    def format(self) -> int:
        """A ckpt that reads only format 1 would merge a QLoRA into weights that it never saw."""
        stages = [each for stage in self.lineage.adapters for each in (stage, *stage.parts())]
        return 2 if any(stage.quantization for stage in stages) else 1

    def encode(self) -> bytes:
        body = {"format": self.format, "hash_algorithm": HASH_ALGORITHM, **asdict(self)}
        return jsonfile.encode({**body, "checksum": _checksum(body)})


def read(folder: Path) -> Manifest | None:
    path = folder / filenames.MANIFEST
    body = jsonfile.read_optional(path)
    if body is None:
        return None
    intact = body.pop("checksum", None) == _checksum(body)
    if intact and isinstance(body.get("format"), int) and body["format"] > FORMAT:
        raise CkptError(
            "manifest-newer",
            f"{path} has format {body['format']}, and this ckpt reads up to {FORMAT}.",
            "Upgrade ckpt.",
        )
    try:
        if intact:
            return _decode(body)
    except (KeyError, TypeError, ValueError, AttributeError):
        pass
    raise CkptError(
        "file-corrupt",
        f"{path} does not match its own checksum: it was damaged or edited.",
        "Copy it again. Or delete it, and lose the hashes and the lineage that it records.",
    )


def read_if_intact(folder: Path) -> Manifest | None:
    """The manifest as proof of ownership, which one that cannot be read is not."""
    try:
        return read(folder)
    except CkptError as error:
        if error.code == "manifest-newer":
            raise
        return None


def library_versions(names: Iterable[str]) -> dict[str, str]:
    from importlib import metadata

    return {
        name: distribution.version
        for name in ("ckpt-toolkit", *names)
        for distribution in metadata.distributions(name=name)
    }


def _own_name(name: str) -> str:
    path = PureWindowsPath(name)  # which reads both kinds of separator
    if cached := hub.from_cache_path(name):
        return cached.repo
    if hub.parse(name):
        return name
    is_in_run = filenames.checkpoint_number(path.name) is not None and path.parent.name
    return f"{path.parent.name}/{path.name}" if is_in_run else path.name


def _checksum(body: Json) -> str:
    # Of the content, not the spelling, so that line endings changed by Git do no harm.
    return new_hash(json.dumps(body, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def _decode(body: Json) -> Manifest:
    files = {name: FileRecord(int(f["size"]), str(f["hash"])) for name, f in body["files"].items()}
    if not all(map(weights.stays_inside, files)):
        raise ValueError("a file outside the folder")
    stages = tuple(map(_decode_stage, body["lineage"]["adapters"]))
    lineage = Lineage(_decode_root(body["lineage"]["base"]), stages)
    training = None
    if recorded := body.get("training"):
        known = {each.name: recorded[each.name] for each in fields(Training)}
        training = Training(**{**known, "start": _decode_root(recorded["start"])})
    foreign = None
    if recorded := body.get("foreign"):
        foreign = Foreign(recorded["run"], tuple(map(tuple, recorded["parameter_names"])))
    return Manifest(body["kind"], lineage, files, body["versions"], training, foreign)


def _decode_root(entry: Json) -> Root:
    members = tuple(map(_decode_stage, entry.get("members", ())))
    return Root(entry["name"], entry["revision"], entry["fingerprint"], members)


def _decode_stage(entry: Json) -> Stage:
    members, continues = tuple(map(_decode_stage, entry["members"])), tuple(entry["continues"])
    rounded = _decode_quantization(entry["quantization"]) if entry.get("quantization") else None
    run, weight = entry["run"], entry.get("weight")
    return Stage(
        entry["id"], entry["name"], entry["step"], continues, members, run, rounded, weight
    )


def _decode_quantization(entry: Json) -> Quantization:
    known = {each.name: entry[each.name] for each in fields(Quantization)}
    known.update(matrices=tuple(entry["matrices"]), transposed=tuple(entry["transposed"]))
    return Quantization(**known)
