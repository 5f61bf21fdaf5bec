"""torchvision's ImageNet weights, from their copies on the Hugging Face Hub."""

from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file

from paceline.errors import UserError
from paceline.policies.resnet.config import torchvision_name, weights_source
from paceline.policies.resnet.model import ResNet


def load_imagenet(resnet: ResNet, weights: str) -> None:
    source = weights_source(resnet.name, weights)
    path = Path(source).expanduser() if source.endswith(".safetensors") else _download(source)
    own = {torchvision_name(name): tensor for name, tensor in resnet.state_dict().items()}
    flag = f"--policy.pretrained_backbone_weights={weights}"
    try:
        stored = {name: tensor for name, tensor in load_file(path).items() if _is_needed(name)}
    except (OSError, SafetensorError) as error:
        raise UserError(
            f"{flag} can't be read ({error}). Check the path, or fetch the file again."
        ) from error
    shapes = {name: tensor.shape for name, tensor in own.items() if _is_needed(name)}
    if {name: tensor.shape for name, tensor in stored.items()} != shapes:
        raise UserError(
            f"{flag} is no {resnet.name} under torchvision's names. Check --policy.vision_backbone."
        )
    for name, tensor in stored.items():
        if not tensor.isfinite().all():
            raise UserError(f"{flag} has non-finite values in {name}. Use other weights.")
        own[name].copy_(tensor)


def _is_needed(name: str) -> bool:
    return not name.startswith("fc.") and not name.endswith("num_batches_tracked")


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
            "or set --policy.pretrained_backbone_weights to another Hub id, a .safetensors file or null."
        ) from error
