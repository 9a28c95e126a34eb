"""Whether the rank files of a distributed save are all there, sound, and of one moment."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import replace

from ckpt import wording
from ckpt.checks import models
from ckpt.checks.catalog import IN_SHARDS
from ckpt.checks.finding import Finding, finding, from_error, has_policy
from ckpt.checks.subject import Subject
from ckpt.errors import CkptError
from ckpt.formats.ranks import shard_folders
from ckpt.formats.ranks.shards import Shards
from ckpt.model import modelconfig, parameter_map
from ckpt.store.checkpoint import Checkpoint
from ckpt.store.runs import Run


def tag(subject: Subject) -> Iterator[Finding]:
    checkpoint = subject.checkpoint
    if checkpoint.named_shards or not checkpoint.shard_folders:
        return
    chosen, named = checkpoint.shard_folders[0], shard_folders.latest_tag(checkpoint.home)
    converted = shard_folders.latest_tag(checkpoint.home, shard_folders.LATEST_UNIVERSAL)
    expected = [checkpoint.home / (each or "") for each in (None, named, converted)]
    if shard_folders.is_tag(chosen) and chosen not in expected:
        problem = (
            "has no `latest` file"
            if named is None
            else f"has a `latest` file that names {named!r}, which is not there"
        )
        yield finding(
            "zero-tag",
            f"{checkpoint.home} {problem}. DeepSpeed would find nothing to load. ckpt takes "
            f"{chosen.name}, which may be a save that was cut off.",
            f"If that is the one that you want, write {chosen.name} into "
            f"{checkpoint.home / shard_folders.LATEST}.",
        )


def state_readable(subject: Subject) -> Iterator[Finding]:
    """Open the shards that lie beside whole weights, and that only a resume needs."""
    checkpoint = subject.checkpoint
    if checkpoint.is_sharded or checkpoint.training:
        return
    try:
        _ = checkpoint.shards
    except CkptError as error:
        found = from_error(error)
        yield replace(found, severity="note") if error.code == "zero-unsupported" else found


def frozen_present(subject: Subject) -> Iterator[Finding]:
    checkpoint = subject.checkpoint
    config, shards = checkpoint.config, checkpoint.shards
    if checkpoint.kind == "model" and config and shards and not shards.has_frozen:
        absent = zero_size_tensors(shards) or models.absent_by_name(config, subject.model_tensors)
        if absent:
            yield frozen_absent(checkpoint, wording.some(absent))


def last_rank_present(subject: Subject) -> Iterator[Finding]:
    """Where whole shapes are not stored, the other ranks' pieces make up a smaller model."""
    checkpoint = subject.checkpoint
    shards = checkpoint.shards if checkpoint.is_sharded and subject.is_readable else None
    if shards is None or shards.has_shapes or not checkpoint.config:
        return
    rows, stated = models.embedding_rows(subject), modelconfig.vocabulary_size(checkpoint.config)
    if rows and stated and rows < stated:
        yield finding(
            "zero-rank-missing",
            f"The pieces in {checkpoint.name} add up to an embedding of {rows:,} rows, and the "
            f"config has {stated:,}. So the files of rank {shards.ranks}, and perhaps of later "
            "ranks, are missing, unless that config is another model's.",
            "Copy every rank's files, or name each node's folder: "
            + wording.command("consolidate", checkpoint.name, "OTHER_NODE"),
        )


def zero_size_tensors(shards: Shards) -> list[str]:
    """The tensors without values, except a head: old DeepSpeed does not record its tie."""
    return [name for name in shards.zero_size_tensors if not parameter_map.is_head(name)]


def frozen_absent(checkpoint: Checkpoint, what: str) -> Finding:
    return finding(
        "zero-frozen-absent",
        f"The shards of {checkpoint.name} lack {what}: frozen weights were left out of the save.",
        "Give the model that the run started from: "
        + wording.command("consolidate", checkpoint.name, "--as", "model", "--base", "BASE"),
    )


def pointing_to_shards(checkpoint: Checkpoint, findings: list[Finding]) -> list[Finding]:
    """Point the fixes to the shards, where those hold values that the weight file lacks."""
    if checkpoint.is_sharded or not any(has_policy(each, IN_SHARDS) for each in findings):
        return findings
    holder = checkpoint if checkpoint.shard_folders else None
    with contextlib.suppress(CkptError):
        run = None if holder else Run.at(checkpoint.home)
        holder = holder or (run.newest_with_shards if run else None)
    if holder is None:
        return findings
    fix = wording.command("recover" if checkpoint.kind == "adapter" else "consolidate", holder.name)
    return [replace(each, fix=fix) if has_policy(each, IN_SHARDS) else each for each in findings]
