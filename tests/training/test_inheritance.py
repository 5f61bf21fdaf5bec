"""A fine-tune reads its data as the checkpoint's was read, also where names are missing or have changed."""

import logging

import numpy as np
import pytest
import torch

import paceline
from paceline.cli.flags import parse_train
from paceline.config.dataset import DatasetConfig, MixedSourceConfig
from paceline.config.evaluation import EnvConfig
from paceline.data.interface import Inherited
from paceline.data.lerobot.dataset import open_dataset
from paceline.data.map_style.dataset import open_map_style
from paceline.errors import UserError
from paceline.eval.matching import compare_frame_rates
from paceline.features import ACTION, STATE, Windows
from paceline.images import resize
from paceline.robot import Origin, Robot
from tests.data.synthetic import write_dataset
from tests.training.robots import (
    EPISODES,
    JOINTS,
    RESIZE,
    SHUFFLE,
    TOP,
    WRIST,
    as_flag,
    fine_tuning,
    first_frame,
    in_parts,
    record,
    record_shuffled,
    renamed,
    shuffled,
)
from tests.training.support import flags, narrow_resnet, run

VECTORS = [{key: each[key] for key in (STATE, ACTION, "task")} for each in EPISODES]
PARTS = {STATE: ["state.arm", "state.grip"], ACTION: ["action.arm", "action.grip"]}


def opened(root, base=None, rename_map=None, **settings):
    inherited = base and Inherited(base)
    return open_dataset(DatasetConfig(root=str(root), **settings), rename_map=rename_map, inherited=inherited)


def actions(dataset):
    samples = dataset.samples(Windows({ACTION: None}))
    return samples.gather(np.arange(len(samples)))[ACTION].tolist()


def write_parts(root, names, form=dict):
    return write_dataset(root, [form(in_parts(each)) for each in VECTORS], fps=10, names=names)


@pytest.mark.parametrize(
    "names",
    [{}, {"action.arm": JOINTS[:3]}, {"action.arm": ["1", "2", "3"], "action.grip": ["1"]}],
    ids=["unnamed", "partly named", "named alike"],
)
def test_columns_that_are_joined_in_another_order(tmp_path, names):
    data = write_parts(tmp_path / "data", names)
    base = opened(data, concat_features=PARTS)
    backwards = {key: parts[::-1] for key, parts in PARTS.items()}
    tuned = opened(data, base.robot, concat_features=backwards)
    assert actions(tuned) == actions(base)
    assert tuned.robot.origins(ACTION)[0].order == (1, 2, 3, 0)
    assert actions(opened(data, tuned.robot)) == actions(base)


def test_the_named_part_of_a_vector_is_matched(tmp_path):
    base = opened(write_parts(tmp_path / "base", {"action.arm": JOINTS[:3]}), concat_features=PARTS)
    turned = write_parts(
        tmp_path / "turned",
        {"action.arm": JOINTS[2::-1]},
        lambda episode: episode | {"action.arm": episode["action.arm"][:, ::-1]},
    )
    assert actions(opened(turned, base.robot)) == actions(base)
    with pytest.raises(UserError, match="Only in the checkpoint: pan, lift, roll"):
        opened(write_parts(tmp_path / "other", {"action.arm": ["x", "y", "z"]}), base.robot)


def test_without_names_the_positions_are_those_that_the_checkpoint_takes(tmp_path):
    first = opened(record(tmp_path / "first", episodes=VECTORS))
    named = record_shuffled(tmp_path / "named", episodes=VECTORS)
    unnamed = record(tmp_path / "unnamed", shuffled, None, episodes=VECTORS)
    second = opened(named, first.robot).robot
    assert actions(opened(unnamed, second)) == actions(first)
    assert actions(opened(unnamed, second, new_robot=True)) == actions(opened(unnamed))

    # What a joint_reorder_processor of LeRobot's is read as.
    reorders = Robot(recordings=({ACTION: Origin({ACTION: None}, order=second.origins(ACTION)[0].order)},))
    tuned = opened(named, reorders)
    assert actions(tuned) == actions(first)
    assert tuned.robot.joints[ACTION] == tuple(JOINTS)


def test_a_map_that_swaps_joints_holds_for_its_own_dataset_alone(tmp_path):
    plain = record(tmp_path / "plain", episodes=VECTORS)
    mislabelled = record(tmp_path / "mislabelled", joints=["lift", "pan", "roll", "grip"], episodes=VECTORS)
    mapped = MixedSourceConfig(root=str(mislabelled), joint_map={"lift": "pan", "pan": "lift"})
    config = DatasetConfig(sources=[mapped, MixedSourceConfig(root=str(plain))])
    mixture = open_dataset(config)
    assert actions(mixture) == 2 * actions(opened(plain))
    assert actions(open_dataset(config, inherited=Inherited(mixture.robot, is_own=True))) == actions(mixture)


def test_a_camera_of_the_first_data_does_not_displace_that_of_the_second(tmp_path):
    side, front = "observation.images.side", "observation.images.front"
    base = opened(record(tmp_path / "base", renamed({TOP: side})), rename_map={side: TOP, "pixels": WRIST})
    data = record(tmp_path / "data", renamed({TOP: front}))
    for robot in (base.robot, Robot(rename_map=base.robot.rename_map)):
        tuned = opened(data, robot, {front: TOP}).robot
        assert [*tuned.readings([side, front], [TOP])[0][TOP].columns] == [front]
        assert tuned.rename_map == {front: TOP, "pixels": WRIST}


def test_an_attempt_that_trained_nothing_sets_no_precedent(tmp_path):
    class Stop(paceline.Callback):
        def on_step(self, run):
            raise KeyError

    data = record(tmp_path / "data")
    base = run(flags(data, tmp_path / "base", "--steps=1", RESIZE))
    scored = ["--dataset.eval_episodes=[3]", "--validation.at_start=true"]
    with narrow_resnet(), pytest.raises(KeyError):
        paceline.train(parse_train(fine_tuning(data, base, tmp_path / "run", *scored)), callbacks=[Stop()])
    assert (tmp_path / "run/checkpoints/000000").is_dir()
    with pytest.raises(UserError, match="trained at 10 fps, and the data has 30"):
        run(fine_tuning(record(tmp_path / "faster", fps=30), base, tmp_path / "run", *scored))


def test_a_resume_notices_rates_in_another_order(tmp_path):
    arguments = flags(record(tmp_path / "data"), tmp_path / "run", RESIZE)
    rates = {"*.bias": 1e-3, "encoder.*": 1e-4}
    run([*arguments, "--steps=1", as_flag("optimizer.lr_by_name", rates)])
    run([f"--config_path={tmp_path / 'run'}", "--resume=true", "--steps=2"])
    with pytest.raises(UserError, match=r'lr_by_name was \{"\*.bias.* is now \{"encoder'):
        run([*arguments, "--steps=3", as_flag("optimizer.lr_by_name", dict(reversed(rates.items())))])


def items_of(episode, chunk):
    def item(key, frame):
        if key.startswith(ACTION):
            return torch.tensor(episode[key][frame].copy()).expand(chunk, -1)
        value = torch.tensor(np.array(episode[key][frame]))
        return value.permute(2, 0, 1) if value.ndim == 3 else value

    return [{key: item(key, frame) for key in episode if key != "task"} for frame in range(4)]


def test_items_are_renamed_joined_and_resized_as_the_checkpoints_data_was(tmp_path):
    swap = {TOP: WRIST, WRIST: TOP}
    changes = [RESIZE, as_flag("rename_map", swap), as_flag("dataset.concat_features", PARTS)]
    base = run(flags(record(tmp_path / "data", in_parts), tmp_path / "base", "--steps=1", *changes))
    still = ["--optimizer.lr=0", "--policy.optimizer_lr_backbone=0", "--finetune.stats=checkpoint"]

    def tuned(*extra):
        config = parse_train(fine_tuning(tmp_path / "data", base, tmp_path / "run", *still, *extra))
        config.dataset = DatasetConfig()
        items = items_of(in_parts(EPISODES[0]), config.policy.chunk_size)
        return config, items

    with narrow_resnet():
        for steps in ("--steps=1", "--steps=2"):
            config, items = tuned(steps)
            agent = paceline.load_policy(paceline.train(config, dataset=items))
        frame = first_frame(in_parts)
        np.testing.assert_array_equal(agent.act(frame), paceline.load_policy(base).act(frame))
    assert agent.fps == 10

    robot = opened(tmp_path / "data", None, swap, concat_features=PARTS, image_size=(24, 32)).robot
    batch = open_map_style(config, items, None, opaque=False, inherited=Inherited(robot)).read([0], [0])
    np.testing.assert_array_equal(batch[TOP][0].permute(1, 2, 0), resize(frame[WRIST], (24, 32)))
    np.testing.assert_allclose(batch[STATE][0], EPISODES[0][STATE][0])


def test_items_are_reordered_and_keep_their_padding(tmp_path):
    first = opened(record(tmp_path / "first", episodes=VECTORS))
    robot = opened(record_shuffled(tmp_path / "second", episodes=VECTORS), first.robot).robot
    config = parse_train(flags("x", tmp_path, "--num_workers=0", as_flag("rename_map", {"command": ACTION})))
    config.dataset = DatasetConfig()
    item = {
        "command": torch.arange(4.0)[SHUFFLE].expand(2, -1),
        "command_is_pad": torch.tensor([False, True]),
    }
    dataset = open_map_style(config, [item], None, opaque=False, inherited=Inherited(robot))
    batch = dataset.read([0], [0])
    assert "command_is_pad now follows" in dataset.samples(Windows({})).corrections()[0]
    assert batch[ACTION][0, 0].tolist() == [0, 1, 2, 3]
    assert batch["action_is_pad"].tolist() == [[False, True]]


@pytest.mark.parametrize(("fps", "remarks"), [(10, 0), (30, 1)])
def test_a_simulator_at_another_rate_is_remarked_on(caplog, fps, remarks):
    with caplog.at_level(logging.WARNING, "paceline"):
        compare_frame_rates(Robot(fps=fps), EnvConfig(type="demo"), 10)
    assert caplog.text.count("trained at 30 fps") == remarks
