"""Downloading policies from the Hugging Face Hub."""

import glob
import re
from collections.abc import Iterable
from pathlib import Path

from paceline.errors import UserError


def download_policy(repo_id: str, revision: str | None, pattern: str) -> Path:
    """Fetch the files that match `pattern` into the cache's folder for the commit, which is named after it."""
    # Not the subfolders, in which some repositories keep every checkpoint of the run.
    return _download(repo_id, revision, [pattern], ["*/*"])


def download_parts(repo_id: str, commit: str, paths: Iterable[str]) -> None:
    """Each is a file or a subfolder."""
    _download(repo_id, commit, [glob.escape(path) + inner for path in paths for inner in ("", "/*")], None)


def _download(repo_id: str, revision: str | None, wanted: list[str], unwanted: list[str] | None) -> Path:
    from huggingface_hub import snapshot_download

    try:
        folder = snapshot_download(
            repo_id, revision=revision, allow_patterns=wanted, ignore_patterns=unwanted
        )
    except Exception as error:  # the Hub's client and its HTTP library share no base class
        raise UserError(
            f"{repo_id} is no folder here, and the Hub didn't serve it ({type(error).__name__}). "
            "Check the path or the name and revision; for a private model, run `hf auth login`."
        ) from error
    return Path(folder)


def is_hub_id(name: str) -> bool:
    return re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) is not None
