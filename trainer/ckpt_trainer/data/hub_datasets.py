"""Datasets on the Hub, through the `datasets` package and always at one commit."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from ckpt import wording
from ckpt.errors import CkptError
from ckpt_trainer.config import data_files
from ckpt_trainer.config.data_files import HubDataset


def pinned(names: Sequence[str], earlier: Sequence[str] = ()) -> tuple[str, ...]:
    """Give each dataset its commit: the one that it has in `earlier`, or else the Hub's."""
    known = {replace(d, revision=None): d for d in map(data_files.hub_dataset, earlier) if d}

    def pin(name: str) -> str:
        dataset = data_files.hub_dataset(name)
        if dataset is None or re.fullmatch("[0-9a-f]{40}", dataset.revision or ""):
            return name
        if before := known.get(replace(dataset, revision=None)):
            return str(before)
        from huggingface_hub import HfApi

        with _errors(dataset):
            commit = HfApi().dataset_info(dataset.repo, revision=dataset.revision, timeout=30).sha
        return str(replace(dataset, revision=commit))

    return tuple(map(pin, names))


def read(dataset: HubDataset) -> Iterator[tuple[int, Any]]:
    try:
        import datasets
    except ImportError as error:
        message = (
            f"{dataset.repo} is a dataset on the Hub, and `datasets` does not import: {error}."
        )
        raise CkptError("config-invalid", message, "pip install datasets") from error
    with _errors(dataset):
        loaded = datasets.load_dataset(
            dataset.repo, dataset.subset, split=dataset.split or "train", revision=dataset.revision
        )
        yield from enumerate(loaded, 1)  # not as Arrow, which holds uneven objects as JSON text


@contextlib.contextmanager
def _errors(dataset: HubDataset) -> Iterator[None]:
    from huggingface_hub import errors

    fix = (
        "Check the path, or the name: ORG/NAME[/SUBSET][@REVISION][:SPLIT]. For a private or gated "
        "dataset, run `hf auth login`."
    )
    try:
        yield
    except Exception as error:  # the HTTP library, and so its errors, differ between versions
        message = (
            f"{dataset} is no file here, and does not load as a dataset from the Hub "
            f"({wording.cause(error)})."
        )
        absent = (errors.RepositoryNotFoundError, errors.RevisionNotFoundError, ValueError)
        if isinstance(error, absent):
            raise CkptError("not-found", message, fix) from error
        raise CkptError("hub-unavailable", message, fix) from error
