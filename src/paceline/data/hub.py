"""Datasets on the Hugging Face Hub, downloaded file by file as they are needed."""

import json
import logging
import os
import re
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import quote

from filelock import FileLock

from paceline.config.dataset import SourceConfig
from paceline.data.files import Folder
from paceline.data.info import INFO
from paceline.errors import UserError

log = logging.getLogger(__name__)

_VERSION_TAGS = ("v3.0", "v2.1", "v2.0")
_STATE = ".cache/paceline"
_PARALLEL_DOWNLOADS = 8


def lerobot_home() -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    hf_home = Path(os.environ.get("HF_HOME") or cache / "huggingface")
    return Path(os.environ.get("HF_LEROBOT_HOME") or hf_home / "lerobot").expanduser()


def locate_repo(config: SourceConfig) -> Folder:
    """A dataset that was recorded or copied to its place is read as it is, without asking the Hub."""
    repo_id, revision = config.repo_id or "", config.revision
    if config.root is not None:
        root = Path(config.root).expanduser()
    elif not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", repo_id):
        raise UserError(
            f"--dataset.repo_id={repo_id} isn't of the form USER/NAME. For a folder, use --dataset.root."
        )
    else:
        root = lerobot_home() / (repo_id if revision is None else f"{repo_id}@{quote(revision, safe='')}")

    # In this order, because another rank that is downloading writes its state first.
    if (root / INFO).exists() and not (root / _STATE).exists():
        if revision is not None:
            log.warning("%s is read as it is, whether or not it is revision %s.", root, revision)
        return Folder(root)
    return _Download(root, repo_id, revision)


class _Download(Folder):
    """A folder that is filled from one commit, so that its files always belong together."""

    def __init__(self, root: Path, repo_id: str, revision: str | None) -> None:
        super().__init__(root)
        self._repo_id = repo_id
        state = root / _STATE / "source.json"
        if not state.exists():
            listing = _list_repo(repo_id, revision, root)
            try:
                state.parent.mkdir(parents=True, exist_ok=True)
                with self._lock():
                    if not state.exists():
                        state.with_suffix(".partial").write_text(json.dumps(listing))
                        state.with_suffix(".partial").rename(state)
            except OSError as error:
                raise UserError(
                    f"{repo_id} can't be downloaded to {root}: {error.strerror}. Choose another --dataset.root."
                ) from None
        saved = json.loads(state.read_text())
        if saved["repo_id"] != repo_id or revision not in (None, saved["revision"], saved["commit"]):
            raise UserError(
                f"{root} holds {saved['repo_id']} at revision {saved['revision']}, not {repo_id} at "
                f"{revision or 'its default'}. Choose another --dataset.root."
            )
        self._commit, self._files = saved["commit"], set(saved["files"])

    def names(self) -> set[str]:
        return self._files | super().names()

    def fetch(self, names: Iterable[str]) -> None:
        wanted = sorted(self._files.intersection(names))
        if all((self.root / name).exists() for name in wanted):
            return
        with self._lock():
            if missing := [name for name in wanted if not (self.root / name).exists()]:
                log.info("Downloading %d files of %s to %s.", len(missing), self._repo_id, self.root)
                with ThreadPoolExecutor(_PARALLEL_DOWNLOADS) as pool:
                    list(pool.map(self._download, missing))

    def _lock(self) -> FileLock:
        return FileLock(self.root / _STATE / "lock")

    def _download(self, name: str) -> None:
        from huggingface_hub import hf_hub_download

        try:
            hf_hub_download(
                self._repo_id, name, repo_type="dataset", revision=self._commit, local_dir=self.root
            )
        except Exception as error:  # the HTTP client's own errors differ between releases of huggingface_hub
            raise _explain(error, self._repo_id, self.root / name) from None


def _list_repo(repo_id: str, revision: str | None, root: Path) -> dict[str, object]:
    from huggingface_hub import HfApi

    api = HfApi()
    try:
        if revision is None:
            tags = {tag.name for tag in api.list_repo_refs(repo_id, repo_type="dataset").tags}
            revision = next((tag for tag in _VERSION_TAGS if tag in tags), "main")
        commit = api.dataset_info(repo_id, revision=revision).sha
        files = api.list_repo_files(repo_id, repo_type="dataset", revision=commit)
    except Exception as error:
        raise _explain(error, repo_id, root / INFO, revision) from None
    if INFO not in files:
        raise UserError(
            f"{repo_id} has no {INFO} at revision {revision}. Choose a LeRobot dataset, v2.0 or later."
        )
    return {"repo_id": repo_id, "revision": revision, "commit": commit, "files": files}


def _explain(error: Exception, repo_id: str, path: Path, revision: str | None = None) -> UserError:
    from huggingface_hub import constants, errors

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
        reason = f"downloading it from {repo_id} failed ({cause}). Repeat the command, or give --dataset.root a copy"
    return UserError(f"{path} is missing, and {reason}.")
