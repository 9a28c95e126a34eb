"""Hub ids, through huggingface-hub: its cache, its offline mode, and only the files needed."""

from __future__ import annotations

import contextlib
import functools
import glob
import re
import shlex
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from ckpt.errors import CkptError
from ckpt.formats import dtypes, filenames, weights
from ckpt.formats.tensor import LazyTensor

_ID = re.compile(r"(?P<repo>(?:\w[\w.-]*/)?\w[\w.-]*)(?:@(?P<revision>[\w./-]+))?", re.ASCII)
_WAITS_SECONDS = (1, 4)
Answer = TypeVar("Answer")
_CACHE_PATH = re.compile(
    r"models--(?P<repo>[\w.-]+)[/\\]snapshots[/\\](?P<commit>[0-9a-f]{40})\W?$"
)


@dataclass(frozen=True)
class HubId:
    repo: str
    revision: str | None = None

    def __str__(self) -> str:
        return f"{self.repo}@{self.revision}" if self.revision else self.repo


@dataclass(frozen=True)
class Snapshot:
    folder: Path  # named after its commit
    offline: bool = False
    # Where the weights were left on the Hub: the file's name, and tensors that cannot be read.
    remote_weights: tuple[str, dict[str, LazyTensor]] | None = None


def parse(text: str) -> HubId | None:
    match = _ID.fullmatch(text)
    return HubId(match["repo"], match["revision"]) if match else None


def from_cache_path(text: str) -> HubId | None:
    """The id behind a path into some machine's Hub cache."""
    match = _CACHE_PATH.search(text)
    return HubId(match["repo"].replace("--", "/"), match["commit"]) if match else None


def downloading(repo: str, subfolder: str) -> str:
    """Say how to get at a model that lies in a subfolder of a repository."""
    folder = repo.rpartition("/")[2]
    command = ["hf", "download", repo, "--include", f"{subfolder}/*", "--local-dir", folder]
    return f"Download it, and give {folder}/{subfolder}: {shlex.join(command)}"


def cached(hub_id: HubId, subfolder: str = "") -> Snapshot | None:
    """What the cache already holds. Never uses the network."""
    from huggingface_hub import try_to_load_from_cache

    prefix = f"{subfolder}/" if subfolder else ""
    for name in (prefix + filenames.ADAPTER_CONFIG, filenames.CONFIG):
        with contextlib.suppress(ValueError):  # not a name that the Hub allows
            found = try_to_load_from_cache(hub_id.repo, name, revision=hub_id.revision)
            if isinstance(found, str):
                return Snapshot(Path(found).parents[name.count("/")], offline=True)
    return None


def fetch(hub_id: HubId, *, subfolder: str = "", headers_only: bool = False) -> Snapshot:
    """Download one copy of the weights and the files that go with it."""
    from huggingface_hub import HfApi, constants, errors

    with _hub_errors(hub_id):
        try:
            options: dict[str, Any] = {
                "revision": hub_id.revision,
                "timeout": constants.HF_HUB_ETAG_TIMEOUT,
            }
            info = _patiently(functools.partial(HfApi().model_info, hub_id.repo, **options))
        except Exception as error:
            # As transformers does: what is cached still works when the Hub does not answer.
            snapshot, names = (
                cached(hub_id, subfolder),
                (*weights.MODEL_FILES, *weights.ADAPTER_FILES),
            )
            was_refused = isinstance(error, errors.RepositoryNotFoundError)
            if snapshot and (
                not was_refused or weights.standard(snapshot.folder / subfolder, names)
            ):
                return snapshot
            raise
        listed = [sibling.rfilename for sibling in info.siblings or ()]
        prefix = f"{subfolder}/" if subfolder else ""
        choices = [prefix + name for name in (*weights.MODEL_FILES, *weights.ADAPTER_FILES)]
        main = next((name for name in choices if name in listed), None)
        wanted = [name for name in listed if _is_companion(name, prefix, headers_only)]
        indexes = [main] if main and main.endswith(".json") else []
        current = cached(hub_id, subfolder)
        up_to_date = current and current.folder.name == info.sha
        if current and up_to_date and all((current.folder / n).exists() for n in wanted + indexes):
            folder = current.folder
        else:
            folder = _download(hub_id, wanted + indexes)
        if main is None:
            return Snapshot(folder)
        files = [file.relative_to(folder).as_posix() for file in weights.files_of(folder / main)]
        if all((folder / name).exists() for name in files):
            return Snapshot(folder)
        if headers_only and ".safetensors" in main:
            return Snapshot(folder, remote_weights=(main, _headers(hub_id, folder.name, files)))
        _download(HubId(hub_id.repo, folder.name), files)
        return Snapshot(folder)


def fetch_config(hub_id: HubId) -> Path:
    """The folder of its config.json, with nothing else downloaded."""
    from huggingface_hub import hf_hub_download

    with _hub_errors(hub_id):
        return Path(hf_hub_download(hub_id.repo, filenames.CONFIG, revision=hub_id.revision)).parent


def _patiently(request: Callable[[], Answer]) -> Answer:
    """Retry a request on a server error. huggingface-hub does so only for downloads."""
    for seconds in _WAITS_SECONDS:
        try:
            return request()
        except Exception as error:
            status = getattr(getattr(error, "response", None), "status_code", None)
            if status not in (429, 500, 502, 503, 504):
                raise
        time.sleep(seconds)
    return request()


def _is_companion(name: str, prefix: str, headers_only: bool) -> bool:
    inner = name.removeprefix(prefix)
    if headers_only:
        described = (filenames.CONFIG, filenames.ADAPTER_CONFIG, filenames.TRAINER_STATE)
        return inner in (*described, filenames.MANIFEST) or inner.endswith(".py")
    if inner in (filenames.TRAINER_STATE, filenames.ADAPTER_CONFIG, filenames.CARD):
        return True
    if inner in ("args.json", "sft_args.json", "training_args.yaml"):  # they may scale RoPE
        return True
    weights_like = filenames.is_model_weights(inner) or "adapter_model" in inner
    return not weights_like and not filenames.noise_reason(inner)


def _download(hub_id: HubId, names: list[str]) -> Path:
    from huggingface_hub import snapshot_download

    patterns = [glob.escape(name) for name in names or [filenames.CONFIG]]
    return Path(snapshot_download(hub_id.repo, revision=hub_id.revision, allow_patterns=patterns))


def _headers(hub_id: HubId, commit: str, files: list[str]) -> dict[str, LazyTensor]:
    from concurrent.futures import ThreadPoolExecutor

    from huggingface_hub import parse_safetensors_file_metadata

    def header(file: str) -> dict[str, LazyTensor]:
        tensors = _patiently(
            lambda: parse_safetensors_file_metadata(hub_id.repo, file, revision=commit)
        ).tensors
        return {name: _unreadable(info.dtype, info.shape) for name, info in tensors.items()}

    with ThreadPoolExecutor(8) as pool:
        return {name: t for tensors in pool.map(header, files) for name, t in tensors.items()}


def _unreadable(code: str, shape: list[int]) -> LazyTensor:
    def refuse(_buffer: memoryview, _start: int) -> None:
        raise AssertionError("only the header of this tensor was downloaded")

    return LazyTensor(dtypes.BY_CODE[code], tuple(shape), reader=refuse)


@contextlib.contextmanager
def _hub_errors(hub_id: HubId) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except CkptError:
        raise
    except errors.GatedRepoError:
        message = f"{hub_id.repo} is a gated repository, and you have no access to it yet."
        fix = f"Accept its terms at https://huggingface.co/{hub_id.repo}, then run `hf auth login`."
        raise CkptError("hub-unavailable", message, fix) from None
    except errors.RevisionNotFoundError:
        message = f"{hub_id.repo} has no branch, tag or commit {hub_id.revision}."
        raise CkptError("not-found", message, "Check what follows the @.") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        message = f"{hub_id} is neither a path here nor a repository that the Hub shows you."
        fix = "Check the spelling. For a private repository, run `hf auth login`."
        raise CkptError("not-found", message, fix) from None
    except Exception as error:  # the HTTP library, and so its errors, differ between versions
        is_absent = isinstance(error, errors.EntryNotFoundError)
        if is_absent and not isinstance(error, errors.LocalEntryNotFoundError):
            message = f"{hub_id} has no {filenames.CONFIG}, or lacks a file that it lists."
            raise CkptError(
                "wrong-kind", message, "For an adapter or a GGUF, give its base."
            ) from None
        reason = str(error).strip().partition("\n")[0][:200] or type(error).__name__
        if isinstance(error, errors.OfflineModeIsEnabled):
            reason = "HF_HUB_OFFLINE is set"
        message = f"{hub_id} is not a path here, and could not be fetched from the Hub ({reason})."
        fix = "Check the spelling and the connection, or give the path of a local copy."
        raise CkptError("hub-unavailable", message, fix) from None
