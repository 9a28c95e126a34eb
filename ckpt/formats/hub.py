"""Hub ids, through huggingface-hub: its cache, its offline mode, and only the files needed."""

from __future__ import annotations

import contextlib
import functools
import glob
import re
import shlex
import shutil
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

from ckpt import wording
from ckpt.errors import CkptError
from ckpt.formats import filenames, paths, remote, weights
from ckpt.formats.remote import RemoteSource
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
    # Where the weights were left on the Hub: the name of their file or index, and the tensors.
    remote_weights: tuple[str, dict[str, LazyTensor]] | None = None
    remote_files: dict[Path, RemoteSource] = field(default_factory=dict)


@dataclass(frozen=True)
class Downloads:
    """What the command under way wants of a Hub id, wherever it comes across one."""

    leaves_models: bool = False  # whether their weights stay on the Hub, to be read in ranges
    leaves_adapters: bool = False
    merges_into: Path | None = None  # where it will write about as much as it downloads


_downloads: ContextVar[Downloads] = ContextVar("downloads", default=Downloads())  # noqa: B039


@contextlib.contextmanager
def downloads(**changes: Any) -> Iterator[None]:
    """Change fields of `Downloads` during the block."""
    token = _downloads.set(replace(_downloads.get(), **changes))
    try:
        yield
    finally:
        _downloads.reset(token)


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
    """Download one copy of the weights, unless `downloads` says no, and their companion files."""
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
        return _fetch_listed(hub_id, str(info.sha), listed, subfolder, headers_only)


def _fetch_listed(
    hub_id: HubId, commit: str, listed: list[str], subfolder: str, headers_only: bool
) -> Snapshot:
    from huggingface_hub import hf_hub_download

    prefix = f"{subfolder}/" if subfolder else ""
    main = _main_file(listed, prefix)
    files = [main] if main else []
    wanted = [name for name in listed if _is_companion(name, prefix, headers_only)]
    if main and weights.is_index(Path(main)):  # whose shards may have any names
        index = Path(hf_hub_download(hub_id.repo, main, revision=commit))
        files = [prefix + name for name in sorted(set(weights.weight_map(index).values()))]
        wanted.append(main)
    wanted = [name for name in wanted if name not in files]
    current = cached(hub_id, subfolder)
    folder = current.folder if current and current.folder.name == commit else None
    if folder is None or not all((folder / name).exists() for name in wanted):
        folder = _download(hub_id, wanted)
    absent = [name for name in files if not (folder / name).exists()]
    if main is None or not absent:
        return Snapshot(folder)

    pinned, wishes = HubId(hub_id.repo, folder.name), _downloads.get()
    is_adapter = filenames.is_adapter_file(main.removeprefix(prefix))
    sources = _remote_sources(pinned, folder, absent)
    if headers_only or (wishes.leaves_adapters if is_adapter else wishes.leaves_models):
        return Snapshot(folder, False, (main, weights.read(folder / main, sources)), sources)
    size_bytes = sum(source.size for source in sources.values())
    _check_room(hub_id, folder, size_bytes, None if is_adapter else wishes.merges_into)
    _download(pinned, absent)
    return Snapshot(folder)


def _main_file(listed: list[str], prefix: str) -> str | None:
    """The file or index that a loader would read, or else a model's only weight file."""
    choices = [prefix + name for name in (*weights.MODEL_FILES, *weights.ADAPTER_FILES)]
    if standard := next((name for name in choices if name in listed), None):
        return standard
    loose = [name for name in listed if name.endswith(".safetensors") and "/" not in name]
    is_model = filenames.CONFIG in listed and not prefix
    return loose[0] if is_model and len(loose) == 1 and "-of-" not in loose[0] else None


def _remote_sources(pinned: HubId, folder: Path, names: list[str]) -> dict[Path, RemoteSource]:
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    def source(name: str) -> RemoteSource:
        url = hf_hub_url(pinned.repo, name, revision=pinned.revision)
        size = _patiently(lambda: get_hf_file_metadata(url)).size
        if size is None:
            raise ValueError(f"the server does not say how large {name} is")
        return RemoteSource(folder / name, size, url)

    with ThreadPoolExecutor(remote.CONNECTIONS) as pool:
        return {each.path: each for each in pool.map(source, names)}


def _check_room(hub_id: HubId, cache: Path, size_bytes: int, output: Path | None) -> None:
    """Raise before a download that would not fit, or would leave no room for its merge."""
    existing = next(filter(Path.exists, paths.real(output).parents), None) if output else None
    is_shared = existing is not None and existing.stat().st_dev == cache.stat().st_dev
    usage = shutil.disk_usage(cache)
    if not usage.total or usage.free >= size_bytes * (1 + is_shared):  # some mounts report zeros
        return
    also = ", the merged model needs as much again" if is_shared else ""
    fix = "Free some space, or set HF_HUB_CACHE to a folder on another disk."
    raise CkptError(
        "disk-full",
        f"{hub_id} needs {wording.size(size_bytes)} in the Hub's cache{also}, and that disk has "
        f"{wording.size(usage.free)} free. No weights were downloaded.",
        f"{fix}\nOr merge with --no-cache, which needs room only for the output.",
    )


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
            if remote.status_of(error) not in remote.PASSING_STATUSES:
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
        reason = remote.reason_of(error)
        if isinstance(error, errors.OfflineModeIsEnabled):
            reason = "HF_HUB_OFFLINE is set"
        message = f"{hub_id} is not a path here, and could not be fetched from the Hub ({reason})."
        fix = "Check the spelling and the connection, or give the path of a local copy."
        raise CkptError("hub-unavailable", message, fix) from None
