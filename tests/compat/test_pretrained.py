"""Checkpoints: whole or refused, from any release, and as the start of a fine-tune."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from paceline.compat.pretrained import read_pretrained, save_pretrained
from paceline.errors import UserError
from paceline.features import ACTION, ENV_STATE, STATE
from paceline.policies.features import bind_features
from paceline.rng import draw
from tests.policies.tiny import make_batch, make_config, make_features, make_stats, set_rename_map


def save(folder, kind="act", features=None, rename_map=None, **fields):
    config = make_config(kind, features, **fields)
    policy = config.build()
    save_pretrained(folder, config, policy.state_dict(), make_stats(config.features))
    set_rename_map(folder, rename_map or {})
    return policy


def load(path):
    pretrained = read_pretrained(path)
    pretrained.config.build_processor(pretrained.stats)
    return dict(pretrained.weights(pretrained.config.build()))


def edit_json(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def edit_weights(folder, change):
    weights = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    change(weights)
    save_file(weights, folder / "model.safetensors")


def assert_equal(actual, expected):
    torch.testing.assert_close(dict(actual), dict(expected), rtol=0, atol=0)


@pytest.mark.parametrize("kind", ["act", "diffusion"])
def test_round_trip_from_each_folder_of_a_run(kind, tmp_path):
    folder = tmp_path / "é run/checkpoints/000010/pretrained_model"
    saved = save(folder, kind, rename_map={"joints": STATE}, push_to_hub=True, repo_id="me/p", device="cuda")
    (folder.parent.parent / "last").symlink_to("000010")
    for path in (folder / "config.json", folder, *folder.parents[:3]):
        pretrained = read_pretrained(path)
        assert pretrained.folder == folder
        assert pretrained.config == make_config(kind, pretrained_path=str(path))
    with torch.device("meta"):
        outline = pretrained.config.build()
    assert_equal(pretrained.weights(outline), saved.state_dict())
    np.testing.assert_equal(pretrained.stats, make_stats(saved.config.features))
    assert pretrained.robot.rename_map == {"joints": STATE}


def test_reading_the_settings_imports_no_torch(tmp_path):
    save(tmp_path)
    script = "import sys, paceline.compat.pretrained as p\np.read_pretrained(sys.argv[1])\n"
    script += "print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True) == "False\n"


@pytest.mark.parametrize("fault", ["truncated", "missing"])
def test_each_damaged_file_is_named(fault, tmp_path):
    save(tmp_path / "whole")
    for file in sorted((tmp_path / "whole").iterdir()):
        folder = shutil.copytree(tmp_path / "whole", tmp_path / str(len(list(tmp_path.iterdir()))))
        if fault == "truncated":
            (folder / file.name).write_bytes(file.read_bytes()[:-9])
        else:
            (folder / file.name).unlink()
        expected = "no saved policy" if (fault, file.name) == ("missing", "config.json") else file.name
        with pytest.raises(UserError, match=expected):
            load(folder)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda w: w.pop("model.action_head.bias"), r"1 missing: model.action_head.bias"),
        (lambda w: w.update({"model.other": torch.ones(1)}), r"1 surplus: model.other"),
        (lambda w: w.update({"model.action_head.bias": torch.ones(5)}), r"action_head.bias \(5,\) -> \(2,\)"),
        (lambda w: w["model.action_head.weight"][1, 3].fill_(torch.nan), r"action_head.weight.*non-finite"),
        (lambda w: w["model.action_head.weight"][0, 0].fill_(-torch.inf), r"action_head.weight.*non-finite"),
    ],
)
def test_weights_load_whole_or_not_at_all(change, message, tmp_path):
    save(tmp_path)
    edit_weights(tmp_path, change)
    with pytest.raises(UserError, match=message):
        load(tmp_path)


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("config.json", lambda c: c.update(new_trick=True), "config.json.*new_trick"),
        ("config.json", lambda c: c.update(type="unheard_of"), "'unheard_of' is unknown"),
        ("policy_preprocessor.json", lambda c: c["steps"].append({"class": "os.system"}), "os.system"),
        ("policy_postprocessor.json", lambda c: c.pop("steps"), "damaged"),
    ],
)
def test_what_cannot_be_honoured_is_refused(file, change, message, tmp_path):
    save(tmp_path)
    edit_json(tmp_path / file, change)
    with pytest.raises(UserError, match=message):
        read_pretrained(tmp_path)


def test_a_wrong_path(tmp_path):
    with pytest.raises(UserError, match="doesn't exist"):
        read_pretrained(tmp_path / "nowhere")


def test_a_feature_that_lerobot_renamed_and_so_left_raw_stays_raw(tmp_path, caplog):
    policy = save(tmp_path, rename_map={"joints": STATE})
    for file in tmp_path.glob("policy_*.safetensors"):
        save_file({key.replace(STATE, "joints"): each.clone() for key, each in load_file(file).items()}, file)
    pretrained, raw = read_pretrained(tmp_path), make_batch(policy.config)
    assert torch.equal(pretrained.config.build_processor(pretrained.stats)(raw)[STATE], raw[STATE])
    assert f"unnormalized {STATE}" in caplog.text


def make_old(folder, stats, names):
    """Turn a checkpoint into one of LeRobot 0.3.3: no processors, and statistics among the weights."""
    for file in folder.glob("policy_*"):
        file.unlink()
    modules = {STATE: ["normalize_inputs"], ACTION: ["normalize_targets", "unnormalize_outputs"]}
    buffers = {
        f"{module}.buffer_{key.replace('.', '_')}.{name}": torch.tensor(stats[key][name])
        for key in modules
        for module in modules[key]
        for name in names
    }
    edit_weights(folder, lambda weights: weights.update(buffers))
    edit_json(folder / "config.json", lambda config: config["normalization_mapping"].pop("ENV"))


def to_2024(config):
    modes = config.pop("normalization_mapping")
    for side in ("input", "output"):
        features = config.pop(f"{side}_features")
        config[f"{side}_shapes"] = {key: each["shape"] for key, each in features.items()}
        normalized = {key: each for key, each in features.items() if each["type"] in modes}
        config[f"{side}_normalization_modes"] = {
            key: modes[each["type"]].lower() for key, each in normalized.items()
        }
    if config.pop("type") == "act":
        config["temporal_ensemble_momentum"] = config.pop("temporal_ensemble_coeff")
    else:
        del config["use_separate_rgb_encoder_per_camera"]


@pytest.mark.parametrize(("kind", "names"), [("act", ("mean", "std")), ("diffusion", ("min", "max"))])
@pytest.mark.parametrize("year", [2025, 2024])
def test_old_checkpoints(kind, names, year, tmp_path):
    saved, stats = save(tmp_path, kind), make_stats(make_features())
    make_old(tmp_path, stats, names)
    if year == 2024:
        edit_json(tmp_path / "config.json", to_2024)
    pretrained, raw = read_pretrained(tmp_path), make_batch(saved.config)
    modes = pretrained.config.normalization_mapping
    assert pretrained.config == replace(
        saved.config, pretrained_path=str(tmp_path), normalization_mapping=modes
    )
    assert_equal(load(tmp_path), saved.state_dict())
    batch, expected = (
        pretrained.config.build_processor(pretrained.stats)(raw),
        saved.config.build_processor(stats)(raw),
    )
    assert torch.equal(batch[STATE], expected[STATE]) and torch.equal(batch[ACTION], expected[ACTION])
    assert torch.equal(batch[ENV_STATE], raw[ENV_STATE])


def test_unset_statistics_of_an_old_checkpoint_are_missing(tmp_path):
    save(tmp_path)
    make_old(tmp_path, make_stats(make_features()) | {STATE: {"mean": np.full(3, np.inf)}}, ["mean"])
    with pytest.raises(UserError, match=f"{STATE}.*'mean' is missing"):
        load(tmp_path)


FILM = {
    f"unet.{stage}.blocks.{i}.film.weight" for stage in ("down.0", "down.1", "middle", "up.0") for i in (0, 1)
}
FIRST_BLOCK = {"unet.down.0.blocks.0.first.conv.weight", "unet.down.0.blocks.0.shortcut.weight"}


@pytest.mark.parametrize(
    ("kind", "sizes", "restarted"),
    [
        ("act", {"action": 4}, {"style.action_in.weight", "action_head.weight", "action_head.bias"}),
        ("act", {"state": 7}, {"style.state_in.weight", "state_in.weight"}),
        ("diffusion", {"action": 4}, FIRST_BLOCK | {"unet.head.weight", "unet.head.bias"}),
        ("diffusion", {"state": 2}, FILM),
    ],
)
def test_another_robot_restarts_only_what_must_change(kind, sizes, restarted, tmp_path, caplog):
    saved, pretrained = save(tmp_path, kind).state_dict(), read_pretrained(tmp_path)
    policy = bind_features(pretrained.config, make_features(**sizes), allow_new_sizes=True).build()
    with pytest.raises(UserError, match="restart_resized=true"):
        pretrained.weights(policy)
    state = torch.get_rng_state()
    weights = pretrained.weights(policy, restart_resized=True)
    assert torch.equal(torch.get_rng_state(), state)
    policy.load_state_dict(weights)
    assert {name for name in saved if not torch.equal(saved[name], weights[name])} == restarted
    assert all(name in caplog.text and 0 < weights[name].abs().max() <= 1 for name in restarted)
    torch.manual_seed(5)  # another rank
    assert_equal(pretrained.weights(policy, restart_resized=True), weights)


@torch.no_grad()
@pytest.mark.parametrize("separate", [False, True])
def test_diffusion_without_a_camera_is_the_base_with_that_camera_silent(separate, tmp_path):
    features = make_features(cameras=["top", "wrist"])
    base = save(tmp_path, "diffusion", features, use_separate_rgb_encoder_per_camera=separate).eval()
    pretrained = read_pretrained(tmp_path)
    policy = bind_features(pretrained.config, make_features(cameras=["wrist"])).build().eval()
    policy.load_state_dict(pretrained.weights(policy))

    def silence_top(module, inputs, output):
        output[:6] = 0  # 3 samples of 2 frames

    base.image_encoders[0].register_forward_hook(silence_top)
    batch = base.config.build_processor(pretrained.stats)(make_batch(base.config))
    noise = draw(base.predict_draws(), seed=0, step=0, first=0, count=3)
    torch.testing.assert_close(policy.predict(batch, noise), base.predict(batch, noise), rtol=0, atol=1e-4)


def test_act_takes_fewer_cameras_of_another_size(tmp_path):
    saved = save(tmp_path, "act", make_features(cameras=["top", "wrist"]))
    pretrained = read_pretrained(tmp_path)
    policy = bind_features(pretrained.config, make_features(cameras=["wrist"], size=(96, 96))).build()
    assert_equal(pretrained.weights(policy), saved.state_dict())
