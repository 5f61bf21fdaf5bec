"""torchvision's ImageNet weights, from their copies on the Hugging Face Hub."""

import re

from safetensors.torch import load_file

from paceline.errors import UserError
from paceline.policies.resnet.config import imagenet_repo
from paceline.policies.resnet.model import ResNet


def torchvision_name(name: str) -> str:
    """What torchvision calls the tensor that our ResNet calls `name`."""
    match = re.fullmatch(
        r"(?:stem\.conv|stages\.(\d)\.(\d+)\.(?:convs\.(\d)|(shortcut)))\.(norm\.)?(\w+)", name
    )
    assert match, name
    stage, block, position, shortcut, is_norm, tensor = match.groups()
    prefix = f"layer{int(stage) + 1}.{block}." if stage else ""
    if shortcut:
        return f"{prefix}downsample.{1 if is_norm else 0}.{tensor}"
    return f"{prefix}{'bn' if is_norm else 'conv'}{int(position or 0) + 1}.{tensor}"


def load_imagenet(resnet: ResNet, weights: str) -> None:
    tensors = load_file(_download(imagenet_repo(resnet.name, weights)))
    resnet.load_state_dict({name: tensors[torchvision_name(name)] for name in resnet.state_dict()})


def _download(repo: str) -> str:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    # These weights never change, so a cached copy needs no request.
    if isinstance(cached := try_to_load_from_cache(repo, "model.safetensors"), str):
        return cached
    try:
        return hf_hub_download(repo, "model.safetensors")
    except Exception as error:  # the Hub's client and its HTTP library share no base class
        raise UserError(
            f"The backbone's ImageNet weights can't be fetched from {repo} ({type(error).__name__}). "
            f"Run `hf download {repo} model.safetensors` where the Hub is in reach, "
            "or start from random ones with --policy.pretrained_backbone_weights=null."
        ) from error
