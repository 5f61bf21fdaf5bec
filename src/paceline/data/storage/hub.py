"""Datasets on the Hugging Face Hub, downloaded file by file as they are needed, all from one commit."""

import json
import logging
import os
import re
from collections.abc import Container, Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock

from paceline.config.dataset import REPO_ID, SourceConfig
from paceline.data.prefetch import prefetch
from paceline.data.storage.files import INFO, Folder
from paceline.errors import UserError

log = logging.getLogger(__name__)

_VERSIONS = ("v3.0", "v2.1", "v2.0", "main")
_STATE = ".cache/paceline"
_PARALLEL_DOWNLOADS = 8


@dataclass(frozen=True)
class _Listing:
    repo_id: str
    revision: str
    commit: str
    files: list[str]


def lerobot_home() -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    hf_home = Path(os.environ.get("HF_HOME") or cache / "huggingface")
    return Path(os.environ.get("HF_LEROBOT_HOME") or hf_home / "lerobot").expanduser()


def locate_repo(repo_id: str, config: SourceConfig) -> Folder:
    """A dataset that was recorded or copied to its place is read as it is, without asking the Hub."""
    root = Path(config.root).expanduser() if config.root else lerobot_home() / repo_id
    # In this order, because another rank that is downloading writes its state first.
    is_local = (root / INFO).exists() and not (root / _STATE).exists()
    # An earlier download to LeRobot's home may be partial or old, so it is only a fallback.
    is_download = (root / ".cache/huggingface/download").exists()
    if is_local and (config.root or not (config.revision or is_download)):
        if config.revision:
            raise UserError(
                f"Nothing says that {root} is revision {config.revision}. Read it as it is with "
                "--dataset.revision=null, or download that revision to another --dataset.root."
            )
        return Folder(root)
    check_name(repo_id)
    try:
        return (
            _in_root(repo_id, config.revision, root)
            if config.root
            else _in_cache(repo_id, config.revision, root)
        )
    except OSError as error:
        raise UserError(
            f"{error.filename} can't be written ({error.strerror}). Give another --dataset.root."
        ) from None


def check_name(repo_id: str) -> None:
    if not re.fullmatch(REPO_ID, repo_id):
        raise UserError(
            f"--dataset.repo_id={repo_id} isn't a name like USER/NAME. A folder is --dataset.root."
        )


def _in_cache(repo_id: str, revision: str | None, local: Path) -> Folder:
    """In the cache that LeRobot uses too. The revision is looked up anew whenever the Hub answers."""
    from huggingface_hub import try_to_load_from_cache

    cache = lerobot_home() / "hub"
    try:
        listing = _list_repo(repo_id, revision)
    except Exception as error:  # the HTTP client's own errors differ between releases of huggingface_hub
        for name in [revision] if revision else _VERSIONS:
            if isinstance(found := try_to_load_from_cache(repo_id, INFO, cache, name, "dataset"), str):
                log.info("%s can't be looked up on the Hub; the copy of %s on disk is used.", repo_id, name)
                return _Stranded(Path(found).parents[1], repo_id, error)
        if revision is None and (local / INFO).exists():
            log.info("%s can't be looked up on the Hub; the copy in %s is used.", repo_id, local)
            return _Stranded(local, repo_id, error)
        raise explain(error, repo_id, local / INFO, revision) from None
    locks = cache / ".locks"
    locks.mkdir(parents=True, exist_ok=True)
    lock = FileLock(locks / f"paceline--{repo_id.replace('/', '--')}.lock")
    # By the revision's name, which the cache then remembers for offline use.
    with lock:
        root = _download(repo_id, INFO, listing.revision, local, cache_dir=cache).parents[1]
    return _Download(
        root, _Listing(repo_id, listing.revision, root.name, listing.files), lock, cache_dir=cache
    )


def _in_root(repo_id: str, revision: str | None, root: Path) -> Folder:
    """In a folder of the user's choice, which stays at the commit that it was first filled from."""
    state, lock = root / _STATE / "source.json", root / _STATE / "lock"
    if not state.exists():
        try:
            listing = _list_repo(repo_id, revision)
        except Exception as error:
            raise explain(error, repo_id, root / INFO, revision) from None
        state.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(lock):
            if not state.exists():
                state.with_suffix(".partial").write_text(json.dumps(asdict(listing)))
                state.with_suffix(".partial").rename(state)
    try:
        listing = _Listing(**json.loads(state.read_text()))
    except (TypeError, ValueError, RecursionError):
        raise UserError(
            f"{state} is damaged, so {root}'s commit is unknown. Give another --dataset.root."
        ) from None
    if listing.repo_id != repo_id or revision not in (None, listing.revision, listing.commit):
        raise UserError(
            f"{root} holds {listing.repo_id} at revision {listing.revision}, not {repo_id} at "
            f"{revision or 'its default'}. Give another --dataset.root."
        )
    return _Download(root, listing, FileLock(lock), local_dir=root)


class _Download(Folder):
    def __init__(self, root: Path, listing: _Listing, lock: FileLock, **destination: Path) -> None:
        super().__init__(root)
        self._listing, self._lock, self._destination = listing, lock, destination

    def names(self) -> set[str]:
        return super().names().union(self._listing.files)

    def fetch(self, names: Iterable[str]) -> None:
        repo_id, commit = self._listing.repo_id, self._listing.commit
        wanted = sorted(set(names).intersection(self._listing.files))
        if all((self.root / name).exists() for name in wanted):
            return

        def download(name: str) -> None:
            _download(repo_id, name, commit, self.root, **self._destination)

        with self._lock:
            if missing := [name for name in wanted if not (self.root / name).exists()]:
                log.info("Downloading %d files of %s to %s.", len(missing), repo_id, self.root)
                list(prefetch(download, missing, workers=_PARALLEL_DOWNLOADS, depth=4 * _PARALLEL_DOWNLOADS))


class _Stranded(Folder):
    """An earlier download, which can't be added to now."""

    def __init__(self, root: Path, repo_id: str, error: Exception) -> None:
        super().__init__(root)
        self._repo_id, self._error = repo_id, error

    def fetch(self, names: Iterable[str]) -> None:
        if missing := sorted(name for name in names if not (self.root / name).exists()):
            raise explain(self._error, self._repo_id, self.root / missing[0], self.root.name)


def _list_repo(repo_id: str, revision: str | None) -> _Listing:
    from huggingface_hub import HfApi

    revision, commit = find_commit(repo_id, revision)
    files = HfApi().list_repo_files(repo_id, repo_type="dataset", revision=commit)
    require_info(repo_id, revision, files)
    return _Listing(repo_id, revision, commit, files)


def find_commit(repo_id: str, revision: str | None) -> tuple[str, str]:
    """The revision's name, and the commit that it stands for now."""
    from huggingface_hub import HfApi

    api = HfApi()
    if revision is None:
        refs = api.list_repo_refs(repo_id, repo_type="dataset")
        names = {ref.name for ref in (*refs.tags, *refs.branches)}
        revision = next((name for name in _VERSIONS if name in names), "main")
    return revision, str(api.dataset_info(repo_id, revision=revision).sha)


def require_info(repo_id: str, revision: str, files: Container[str]) -> None:
    if INFO not in files:
        raise UserError(
            f"{repo_id} has no {INFO} at revision {revision}. Choose a LeRobot dataset of v2.0 or later."
        )


def _download(repo_id: str, name: str, revision: str, root: Path, **destination: Any) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(repo_id, name, repo_type="dataset", revision=revision, **destination))
    except Exception as error:
        raise explain(error, repo_id, root / name, revision) from None


def explain(error: Exception, repo_id: str, path: Path, revision: str | None) -> UserError:
    from huggingface_hub import constants, errors

    if isinstance(error, UserError):
        return error
    if constants.HF_HUB_OFFLINE:
        reason = "HF_HUB_OFFLINE forbids downloading it. Unset that, or give --dataset.root a copy"
    elif isinstance(error, errors.RevisionNotFoundError):
        reason = f"{repo_id} has no revision {revision}. Correct --dataset.revision"
    elif isinstance(error, errors.RepositoryNotFoundError):
        reason = (
            f"the Hub has no dataset {repo_id} that you may read. "
            "Correct --dataset.root or --dataset.repo_id, or run `hf auth login`"
        )
    else:
        cause = (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
        reason = f"downloading it from {repo_id} failed ({cause}). Try again, or give --dataset.root a copy"
    return UserError(f"{path} is missing, and {reason}.")
