"""Uploading a policy to the Hugging Face Hub, with its model card."""

import textwrap
from collections.abc import Sequence
from pathlib import Path

from paceline.compat.hub import is_hub_id
from paceline.config.policy import PolicyConfig
from paceline.config.train import TrainConfig
from paceline.errors import PacelineError, UserError


def check_upload(config: TrainConfig) -> None:
    """Refuse now what would make the upload fail after the last step. Makes no request."""
    if not config.policy.push_to_hub:
        return
    from huggingface_hub import get_token
    from huggingface_hub.errors import HFValidationError
    from huggingface_hub.utils import validate_repo_id

    try:
        validate_repo_id(config.policy.repo_id or "")
    except HFValidationError as error:
        raise UserError(
            "--policy.push_to_hub=true needs a repository, such as --policy.repo_id=owner/name, "
            "in letters, digits, '-', '_' and '.'."
        ) from error
    if not config.save_checkpoint:
        raise UserError(
            "--policy.push_to_hub=true uploads the last checkpoint. Leave out --save_checkpoint=false."
        )
    if get_token() is None:
        raise UserError("--policy.push_to_hub=true needs a token. Run `hf auth login`, or set HF_TOKEN.")


def upload_policy(folder: Path, config: TrainConfig, notes: Sequence[str] = ()) -> str:
    """Commit a pretrained_model folder and a model card at once, and return the repository's address."""
    from huggingface_hub import CommitOperationAdd, HfApi

    paths = (path for path in sorted(folder.rglob("*")) if path.is_file())
    files = [CommitOperationAdd(path.relative_to(folder).as_posix(), path) for path in paths]
    card = CommitOperationAdd("README.md", model_card(config, notes).encode())
    try:
        api = HfApi()
        repo = api.create_repo(config.policy.repo_id or "", private=config.policy.private, exist_ok=True)
        if config.policy.private and not api.repo_info(repo.repo_id).private:  # it existed, and stays public
            raise UserError(
                "It is public, despite --policy.private=true. Make it private on the Hub, or name another."
            )
        api.create_commit(
            repo.repo_id, [*files, card], commit_message="Upload a policy trained with Paceline"
        )
    except Exception as error:
        raise PacelineError(
            f"The upload to {config.policy.repo_id} failed: {textwrap.shorten(str(error), 200)}\n"
            f"The policy is safe in {folder}. To try again, repeat the command with that run's --output_dir."
        ) from error
    return str(repo)


def model_card(config: TrainConfig, notes: Sequence[str]) -> str:
    from huggingface_hub import ModelCardData

    policy, base = config.policy, config.policy.pretrained_path
    header = ModelCardData(
        library_name="lerobot",
        pipeline_tag="robotics",
        license=policy.license,
        tags=["robotics", "lerobot", "paceline", policy.type, *(policy.tags or [])],
        datasets=config.dataset.repo_id if is_hub_id(config.dataset.repo_id or "") else None,
        base_model=base if base and is_hub_id(base) and not Path(base).exists() else None,
    )
    modes = policy.normalization_mapping
    features = [f"{key}: {list(each.shape)}, {modes[each.type]}" for key, each in policy.features.items()]
    sections = [
        f"---\n{header.to_yaml()}\n---",
        f"# {policy.type} policy",
        *_how_to_load(policy),
        "## Inputs and outputs",
        _verbatim(features),
        *(["## Before you run it in LeRobot", _verbatim(notes)] if notes else []),
        "All settings of the run are in `paceline_config.json`.",
    ]
    return "\n\n".join(sections) + "\n"


def _how_to_load(policy: PolicyConfig) -> list[str]:
    if not policy.capabilities.loads_in_lerobot:
        return ["Trained with Paceline. `paceline.load_policy` needs its model's code, which is not in here."]
    commands = [
        f"{command} --policy.path={policy.repo_id} …" for command in ("paceline eval", "lerobot-eval")
    ]
    return ["Trained with Paceline, and saved in LeRobot's format. Either loads it:", _verbatim(commands)]


def _verbatim(lines: Sequence[str]) -> str:
    """An indented block, in which nothing that a dataset names is read as markup."""
    return textwrap.indent("\n".join(lines), "    ")
