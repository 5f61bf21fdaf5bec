"""Policies on the Hugging Face Hub."""

from pathlib import Path

from paceline.errors import UserError


def download_policy(repo_id: str, revision: str | None) -> Path:
    from huggingface_hub import snapshot_download

    try:
        # Not the subfolders, in which some repositories keep every checkpoint of the run.
        folder = snapshot_download(
            repo_id, revision=revision, allow_patterns=["*.json", "*.safetensors"], ignore_patterns=["*/*"]
        )
    except Exception as error:  # the Hub's client and its HTTP library share no base class
        raise UserError(
            f"{repo_id} is no folder here, and the Hub didn't serve it ({type(error).__name__}). "
            "Check the path or the name and revision; for a private model, run `hf auth login`."
        ) from error
    return Path(folder)
