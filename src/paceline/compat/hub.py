"""Downloading policies from the Hugging Face Hub."""

import re
from pathlib import Path

from paceline.errors import UserError


def download_policy(repo_id: str, revision: str | None, *patterns: str, subfolders: bool = False) -> Path:
    """Fetch the files that match into the cache's folder for the commit, which is named after it."""
    from huggingface_hub import snapshot_download

    unwanted = None if subfolders else "*/*"  # there some repositories keep every checkpoint of the run
    try:
        folder = snapshot_download(
            repo_id, revision=revision, allow_patterns=list(patterns), ignore_patterns=unwanted
        )
    except Exception as error:  # the Hub's client and its HTTP library share no base class
        raise UserError(
            f"{repo_id} is no folder here, and the Hub didn't serve it ({type(error).__name__}). "
            "Check the path or the name and revision; for a private model, run `hf auth login`."
        ) from error
    return Path(folder)


def is_hub_id(name: str) -> bool:
    return re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) is not None
