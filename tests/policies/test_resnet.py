import pytest
import torch
from safetensors.torch import load_file, save_file

from paceline.errors import UserError
from paceline.policies.resnet.config import RESNETS, feature_map_size, torchvision_name, weights_source
from paceline.policies.resnet.model import ResNet
from tests.mock_hub import serve_hub
from tests.policies.tiny import make_config, make_features

CAMERA = make_features(cameras=["top"])
IMAGENET = {"pretrained_backbone_weights": "ResNet18_Weights.IMAGENET1K_V1"}


@pytest.mark.parametrize("name", RESNETS)
def test_tensors_are_torchvisions(name):
    import torchvision

    with torch.device("meta"):
        ours, theirs = ResNet(name, torch.nn.BatchNorm2d), torchvision.models.get_model(name)
    expected = {key: each.shape for key, each in theirs.state_dict().items() if not key.startswith("fc.")}
    assert {torchvision_name(key): each.shape for key, each in ours.state_dict().items()} == expected


@torch.no_grad()
def test_both_policies_start_from_the_hubs_weights_and_give_torchvisions_features(tmp_path):
    import torchvision

    torch.manual_seed(0)
    theirs = torchvision.models.resnet18()
    theirs(torch.randn(2, 3, 64, 64) + 1)  # moves BatchNorm's statistics
    (tmp_path / "repo").mkdir()
    save_file(theirs.state_dict(), tmp_path / "repo/model.safetensors")
    act = make_config("act", CAMERA, **IMAGENET).build()
    diffusion = make_config("diffusion", CAMERA, use_group_norm=False, **IMAGENET).build()
    with serve_hub(tmp_path) as hub:
        with pytest.raises(UserError, match=r"timm/resnet18.tv_in1k.*pretrained_backbone_weights"):
            act.load_backbones()
        hub.publish("timm/resnet18.tv_in1k", tmp_path / "repo")
        act.load_backbones()
        hub.fail = "."  # the cached copy serves from now on
        diffusion.load_backbones()

    images = torch.randn(2, 3, 65, 96)
    expected = torch.nn.Sequential(*list(theirs.eval().children())[:-2])(images)
    assert expected.shape[2:] == feature_map_size(images.shape)
    for backbone in (act.backbone, diffusion.image_encoders[0].backbone.eval()):
        torch.testing.assert_close(backbone(images), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.slow
def test_real_imagenet_weights_load_by_hub_id():
    from huggingface_hub import hf_hub_download

    policy = make_config("act", CAMERA, pretrained_backbone_weights="timm/resnet18.a1_in1k").build()
    policy.load_backbones()
    published = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    assert torch.equal(policy.backbone.stages[3][1].convs[1].weight, published["layer4.1.conv2.weight"])
    assert torch.equal(policy.backbone.stem.conv.norm.running_var, published["bn1.running_var"])


def test_a_file_that_is_absent_or_holds_another_model_is_refused(tmp_path):
    path = tmp_path / "backbone.safetensors"
    policy = make_config("act", CAMERA, pretrained_backbone_weights=str(path)).build()
    with pytest.raises(UserError, match="can't be read"):
        policy.load_backbones()
    save_file({"conv1.weight": torch.ones(64, 3, 7, 7)}, path)
    with pytest.raises(UserError, match="is no resnet18"):
        policy.load_backbones()


def test_names_of_weights():
    assert weights_source("resnet34", "DEFAULT") == "timm/resnet34.tv_in1k"
    assert weights_source("resnet50", "ResNet50_Weights.DEFAULT") == "timm/resnet50.tv2_in1k"
    assert weights_source("resnet50", "IMAGENET1K_V1") == "timm/resnet50.tv_in1k"
