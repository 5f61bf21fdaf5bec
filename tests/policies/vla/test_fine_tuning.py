"""The command lines that people use, on a mock Hub; and what a fine-tune keeps of its base."""

import json
import re
import shlex
import shutil

import numpy as np
import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import load_file, save_file

from paceline.compat.files import read_base
from paceline.compat.lora import choose_modules
from paceline.compat.policy_config import write_policy_fields
from paceline.compat.pretrained import read_pretrained
from paceline.config.finetune import PeftConfig
from paceline.data.lerobot.dataset import LeRobotDataset
from paceline.errors import UserError
from paceline.features import ACTION, STATE
from paceline.policies.flow.pretrained import read_config
from paceline.policies.smolvla.config import SmolVLAConfig
from paceline.policies.smolvla.model import vlm_name
from tests.data.synthetic import make_dataset, make_episodes
from tests.launch.test_accelerate import accelerate
from tests.mock_hub import serve_hub
from tests.policies.vla.runs import flags, load, outputs_of, write_base
from tests.policies.vla.tiny import CAMERAS, features, scrambled, tiny_config, tiny_fields, write_vlm
from tests.training.support import complete, loss_gap, run, saved_steps, series, weights

FINE_TUNE = (
    "--policy.path=lerobot/smolvla_base --policy.push_to_hub=false --dataset.repo_id=lerobot/svla_so100_sorting "
    "--dataset.video_backend=pyav --steps=50 --save_freq=25 --log_freq=5 --batch_size=1 --num_workers=0 "
    "--output_dir={}/a --wandb.enable=false"
)
FROM_SCRATCH = (
    "--policy.type=smolvla --policy.push_to_hub=false --dataset.repo_id=lerobot/svla_so100_sorting "
    "--steps=100 --save_freq=50 --batch_size=2 --output_dir={}/b"
)
OTHER_CAMERAS = {f"observation.images.camera{n}": (3, 16, 16) for n in (1, 2, 3)}


@pytest.fixture
def publish(tmp_path, data):
    """Serves a tiny SmolVLM2 and the dataset, and gives a function that publishes a base with these cameras."""
    with serve_hub(tmp_path) as hub:
        name = SmolVLAConfig.vlm_model_name
        vlm = write_vlm(tmp_path / "vlm", width=16, depth=1, image_size=512, tower_width=2)
        tensors = scrambled(
            tiny_config("smolvla", vlm, resize_imgs_with_padding=(512, 512)).build()
        ).state_dict()
        save_file(
            {vlm_name(n): each for n, each in tensors.items() if vlm_name(n)}, vlm / "model.safetensors"
        )
        hub.publish(name, vlm)
        hub.publish("lerobot/svla_so100_sorting", data, repo_type="dataset", revisions=("main", "v3.0"))

        def publish_base(cameras):
            sizes = features(cameras, state=6, action=6)
            base = write_base(
                tmp_path / "base", "smolvla", name, resize_imgs_with_padding=(256, 256), **sizes
            )
            hub.publish("lerobot/smolvla_base", base)
            return hub

        read_config.cache_clear()
        yield publish_base
        read_config.cache_clear()


def test_the_fine_tuning_line_trains_as_typed_and_offline_after_a_dry_run(publish, tmp_path, monkeypatch):
    hub = publish(CAMERAS)
    arguments = FINE_TUNE.format(tmp_path).split()
    for folder in (tmp_path / "huggingface").glob("hub/models--*"):
        shutil.rmtree(folder)  # writing the base has fetched some
    read_config.cache_clear()
    run([*arguments, "--dry_run"])

    read_config.cache_clear()
    hub.requests.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert saved_steps(run(arguments)) == [25, 50]
    assert hub.requests == []


def test_the_fine_tuning_line_prints_the_rename_map_that_makes_it_train(publish, tmp_path):
    publish(OTHER_CAMERAS)
    arguments = FINE_TUNE.format(tmp_path).split()
    with pytest.raises(UserError) as refusal:
        run(arguments)
    (suggestion,) = shlex.split(re.search(r"--rename_map='.*'", str(refusal.value))[0])
    saved = read_pretrained(run([*arguments, suggestion]))
    assert saved.config.cameras == list(saved.robot.rename_map.values()) == list(OTHER_CAMERAS)[:2]
    assert (saved.config.action_dim, saved.config.vlm_model_name) == (3, SmolVLAConfig.vlm_model_name)


def test_the_line_from_scratch_trains_on_the_published_vlm(publish, tmp_path):
    trained = weights(run([*FROM_SCRATCH.format(tmp_path).split(), "--steps=1"]))
    for name, weight in load_file(tmp_path / "vlm/model.safetensors").items():
        assert torch.equal(trained[f"model.vlm_with_expert.vlm.{name}"], weight), name


@pytest.mark.parametrize(
    "flag",
    ["--policy.freeze_vision_encoder=true", "--policy.train_expert_only=true", "--optimizer.freeze=[tower]"],
)
@pytest.mark.parametrize("extra", [[], ["--dry_run"]])
def test_a_new_pi0_keeps_no_random_part_frozen(flag, extra, data, vlm, tmp_path):
    settings = [f"--policy.{name}={value}" for name, value in tiny_fields("pi0", vlm).items()]
    with pytest.raises(UserError, match=r"would stay random.*--policy\.path=lerobot/pi0_base"):
        run(
            [
                f"--dataset.root={data}",
                f"--output_dir={tmp_path}/run",
                "--policy.type=pi0",
                *settings,
                flag,
                *extra,
            ]
        )


def test_a_frozen_tensor_does_not_start_afresh(data, bases, tmp_path):
    larger = ("--policy.image_resolution=[42,42]", "--finetune.restart_resized=true")
    with pytest.raises(UserError, match=r"(?s)tower\.position_embedding.*would stay random"):
        run(flags(data, bases["pi0"], tmp_path / "run", *larger, "--policy.freeze_vision_encoder=true"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "options", "layout", "steps"),
    [
        (FINE_TUNE, "--num_processes=2 --use_fsdp --fsdp_version=2", "FSDP on 2 ranks", [25, 50]),
        (FROM_SCRATCH, "--num_processes=1", "one process", [50, 100]),
    ],
    ids=["fine_tune", "from_scratch"],
)
def test_both_lines_as_commands_under_accelerate(line, options, layout, steps, publish, tmp_path):
    publish(CAMERAS)
    launcher = accelerate(*options.split())
    code, output = complete(line.format(tmp_path).split(), launcher=launcher)
    assert code == 0 and layout in output, output
    assert saved_steps(next(tmp_path.glob("[ab]/"))) == steps


def test_relative_actions_get_statistics_of_their_own(bases, tmp_path):
    content = {"lengths": (9, 11), "cameras": tuple(CAMERAS)}
    data = make_dataset(tmp_path / "data", **content)
    relative = ("--policy.use_relative_actions=true", "--policy.relative_exclude_joints=[JOINT_1]")
    saved = read_pretrained(run(flags(data, bases["pi05"], tmp_path / "run", "--steps=1", *relative)))
    assert saved.config.action_feature_names == ["joint_0", "joint_1", "joint_2"]
    differences = np.concatenate(
        [
            episode[ACTION][t : t + 6] - episode[STATE][t, :3] * [1, 0, 1]
            for episode in make_episodes(**content)
            for t in range(len(episode[STATE]))
        ]
    )
    np.testing.assert_allclose(saved.stats[ACTION]["mean"], differences.mean(axis=0), rtol=1e-5)
    np.testing.assert_allclose(saved.stats[ACTION]["q99"], np.quantile(differences, 0.99, axis=0), rtol=1e-5)


def test_joint_names_come_from_the_flag_or_the_data_but_not_from_the_base(data, vlm, tmp_path, capsys):
    base = write_base(tmp_path / "base", "pi0", vlm, action_feature_names=["gripper", "x", "y"])

    def relative_joints(name, *extra):
        arguments = flags(
            data, base, tmp_path / name, "--steps=1", "--policy.use_relative_actions=true", *extra
        )
        return read_pretrained(run([*arguments, "--dataset.new_robot=true"])).config.relative_joints

    assert relative_joints("named", "--policy.action_feature_names=[a,b,gripper]") == [True, True, False]
    assert "matches none" not in capsys.readouterr().err
    assert relative_joints("inherited") == [True, True, True]
    assert "'gripper' in --policy.relative_exclude_joints matches none" in capsys.readouterr().err
    with pytest.raises(UserError, match="2 names for 3 joints"):
        relative_joints("short", "--policy.action_feature_names=[a,b]")
    with pytest.raises(UserError, match=r"fine-tune with --finetune\.stats=dataset"):
        relative_joints("stale", "--finetune.stats=checkpoint")


def test_an_adapter_names_the_commit_of_its_base(publish, tmp_path):
    commit = publish(CAMERAS).repos["model", "lerobot/smolvla_base"].refs["main"]
    folder = run([*FINE_TUNE.format(tmp_path).split(), "--steps=1", "--peft.r=2"])
    assert read_base(folder / "checkpoints/last/pretrained_adapter") == ("lerobot/smolvla_base", commit)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["smolvla", "pi05"])
def test_compiled_blocks_have_no_graph_breaks(kind, data, bases, tmp_path):
    settings = [
        f"--accelerator.compile.{flag}" for flag in ("enable=true", "backend=eager", "fullgraph=true")
    ]
    plain = run(flags(data, bases[kind], tmp_path / "plain/run", "--steps=6"))
    compiled = run(flags(data, bases[kind], tmp_path / "compiled/run", "--steps=6", *settings))
    assert len(series(compiled)) == 6 and loss_gap(compiled, plain) < 1e-5


def test_a_pi0_with_openpis_names_and_tied_embeddings_loads(vlm, tmp_path):
    base = write_base(tmp_path, "pi0", vlm)
    expected = outputs_of(*load(base))
    stored = load_file(base / "model.safetensors")
    renamed = {
        name.removeprefix("model."): t.clone() for name, t in stored.items() if "embed_tokens" not in name
    }
    (base / "model.safetensors").unlink()
    save_file(renamed, base / "model.safetensors")
    torch.testing.assert_close(outputs_of(*load(base)), expected, rtol=0, atol=0)


def test_the_towers_names_of_earlier_releases_load_and_choose_adapters(vlm, tmp_path):
    base = write_base(tmp_path, "pi05", vlm)
    policy, processor = load(base)
    stored = load_file(base / "model.safetensors")
    older = {
        name.replace("vision_tower.", "vision_tower.vision_model."): t.clone() for name, t in stored.items()
    }
    assert not any("vision_model" in name for name in stored) and older.keys() != stored.keys()
    (base / "model.safetensors").unlink()
    save_file(older, base / "model.safetensors")
    torch.testing.assert_close(outputs_of(*load(base)), outputs_of(policy, processor), rtol=0, atol=0)
    for tower in ("vision_tower", "vision_tower.vision_model"):
        settings = PeftConfig(
            target_modules=[f"{tower}.encoder.layers.1.mlp.fc1"],
            full_training_modules=[f"{tower}.post_layernorm"],
        )
        assert choose_modules(policy, settings) == (["tower.layers.1.mlp.fc1"], ["tower.post_layernorm"])


def test_the_settings_of_the_first_pi0_are_translated(vlm, tmp_path):
    path = write_base(tmp_path, "pi0", vlm) / "config.json"
    fields = json.loads(path.read_text())
    del fields["image_resolution"], fields["num_inference_steps"]
    older = {"proj_width": 1024, "num_steps": 7, "resize_imgs_with_padding": [28, 28], "use_cache": True}
    path.write_text(json.dumps(fields | older))
    config = read_pretrained(tmp_path).config
    assert (config.num_inference_steps, config.image_resolution) == (7, (28, 28))
    assert not config.build().centres_images and write_policy_fields(config)["centre_images"] is False
    path.write_text(json.dumps(fields | older | {"adapt_to_pi_aloha": True}))
    with pytest.raises(UserError, match="adapt_to_pi_aloha=True"):
        read_pretrained(tmp_path)


def test_a_stored_run_whose_prompts_are_cut_resumes(data, bases, tmp_path, monkeypatch):
    arguments = flags(data, bases["smolvla"], tmp_path / "run", "--policy.tokenizer_max_length=2")
    run([*arguments, "--steps=1"])
    monkeypatch.setattr(SmolVLAConfig, "tokenizer_max_length", 2)  # as if nobody had chosen it
    assert len(series(run([*arguments, "--steps=2"]))) == 2
    with pytest.raises(UserError, match="Prompts would be cut to 2 tokens"):
        run([*arguments, f"--output_dir={tmp_path / 'new'}"])


def test_a_streams_prompts_are_checked_too(data, bases, tmp_path, monkeypatch):
    monkeypatch.setattr(SmolVLAConfig, "tokenizer_max_length", 2)
    monkeypatch.setattr(LeRobotDataset, "is_cacheable", False)
    monkeypatch.setattr(LeRobotDataset, "stream", {"commits": {}})
    with pytest.raises(UserError, match="Prompts would be cut to 2 tokens"):
        run(flags(data, bases["smolvla"], tmp_path / "run", "--policy.tokenizer_max_length=2"))
