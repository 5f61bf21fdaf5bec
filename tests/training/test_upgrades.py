"""A stored run that a fix changes still opens: its resume names the change, and the printed flags go on."""

import json
import shlex
import shutil

import pytest

from paceline.checkpoint.checksums import CHECKSUMS, checksum
from paceline.checkpoint.state import read_state
from paceline.errors import UserError
from tests.data.support import edit_json
from tests.policies.vla.runs import write_base
from tests.policies.vla.tiny import write_vlm
from tests.training.robots import (
    EPISODES,
    JOIN,
    RESIZE,
    as_flag,
    fine_tuning,
    first_frame,
    in_parts,
    record,
    record_shuffled,
)
from tests.training.support import assert_identical, flags, narrow_resnet, run, saved_steps


def as_format_1(folder, change=lambda config: None):
    """As the first release wrote it, where `change` makes the saved settings those that it would have saved."""
    checkpoint = (folder / "checkpoints/last").resolve()
    (checkpoint / "policy").unlink()
    for file in checkpoint.glob("*/paceline_robot.json"):
        file.unlink()
    for file in checkpoint.glob("*/policy_p*processor.json"):
        with edit_json(file) as pipeline:
            pipeline["steps"] = [step for step in pipeline["steps"] if "added_by" not in step]
    with edit_json(checkpoint / "training_state/state.json") as state:
        state["format_version"] = 1
        del state["held_out"]
        change(state["config"])
    with edit_json(checkpoint / CHECKSUMS) as listed:
        listed["sha256"] = {
            name: checksum(checkpoint / name) for name in listed["sha256"] if (checkpoint / name).exists()
        }
    return folder


def refused(arguments, message):
    with pytest.raises(UserError, match=message) as refusal:
        run(arguments)
    return str(refusal.value)


def way_on(message):
    return shlex.split(message.partition("to go on like that, add ")[2].splitlines()[0].removesuffix(")"))


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return record(tmp_path_factory.mktemp("upgrades") / "data")


@pytest.mark.parametrize(
    ("asked", "own_rate"),
    [
        (["--policy.optimizer_lr=1e-4", "--policy.optimizer_lr_backbone=1e-6"], 1e-6),
        (["--optimizer.lr=1e-4"], 1e-5),
    ],
)
def test_an_act_whose_backbone_had_the_main_rate(tmp_path, data, asked, own_rate):
    as_it_ran = [RESIZE, *asked, "--policy.optimizer_lr_backbone=1e-4"]
    whole = run(flags(data, tmp_path / "whole", *as_it_ran, "--steps=3"))
    folder = run(flags(data, tmp_path / "run", *as_it_ran, "--steps=2"))
    as_format_1(folder, lambda config: config["policy"].update(optimizer_lr_backbone=own_rate))
    repeated = flags(data, folder, RESIZE, *asked, "--steps=3")
    message = refused(repeated, "gave the backbone the main rate")
    fixed = run(
        [
            *repeated,
            f"--output_dir={shutil.copytree(folder, tmp_path / 'fixed', symlinks=True)}",
            "--allow_changes=true",
        ]
    )
    assert json.loads((fixed / "config.json").read_text())["optimizer"]["lr_by_name"] == {
        "backbone.*": own_rate
    }
    assert_identical(run([*repeated, *way_on(message)]), whole)


def test_a_pi05_whose_loss_and_default_adapters_have_changed(tmp_path, data):
    base = write_base(tmp_path / "base", "pi05", write_vlm(tmp_path / "vlm"))
    repeated = fine_tuning(data, base, tmp_path / "run", "--policy.input_features=null", "--peft.r=2")
    targets = r"--peft.target_modules=.*\.gemma_expert\..*\.[qv]_proj|model\.action_(in|out)_proj"
    as_format_1(run([*repeated, targets]), lambda config: config["peft"].update(target_modules=None))
    message = refused([*repeated, "--steps=3"], "past an episode's end are now left out")
    assert "Add --allow_changes=true" in message
    folder = run([*repeated, "--steps=3", *way_on(message), "--allow_changes=true"])
    assert saved_steps(run([*repeated, "--steps=4", *way_on(message)])) == [2, 3, 4] == saved_steps(folder)


def test_a_mixture_whose_joints_went_by_position(tmp_path, data):
    sources = [{"root": str(data)}, {"root": str(record_shuffled(tmp_path / "other"))}]
    arguments = [*flags("", tmp_path / "run", RESIZE)[1:], as_flag("dataset.sources", sources)]
    as_format_1(run([*arguments, "--steps=1"]))
    refused([*arguments, "--steps=2"], "the joints of action are now matched by name")
    assert saved_steps(run([*arguments, "--steps=2", "--allow_changes=true"])) == [1, 2]


def test_a_run_that_did_not_record_its_held_out_episodes(tmp_path):
    episodes = [each | {"task": "one"} for each in EPISODES]
    arguments = flags(record(tmp_path / "data", episodes=episodes[:3]), tmp_path / "run", RESIZE)
    as_format_1(run([*arguments, "--dataset.eval_split=0.2", "--steps=1"]))
    arguments += [f"--dataset.root={record(tmp_path / 'more', episodes=episodes)}", "--steps=2"]
    message = refused([*arguments, "--dataset.eval_split=0.2"], "didn't record the held-out episodes")
    remedy = message.partition("to keep them, add ")[2].partition(")")[0].replace("THEIR NUMBERS", "2")
    folder = run([*arguments, *remedy.split(), "--allow_changes=true"])
    assert [index for _, index, _ in read_state(folder / "checkpoints/last").held_out] == [2]


def test_its_policy_takes_raw_observations_by_its_saved_settings(tmp_path):
    import paceline

    named = JOIN.replace('"state.*"', '"state.arm", "state.grip"')
    folder = run(flags(record(tmp_path / "data", in_parts), tmp_path / "run", "--steps=1", RESIZE, named))
    with narrow_resnet():
        expected = paceline.load_policy(folder).act(first_frame(in_parts))
        agent = paceline.load_policy(as_format_1(folder))
    assert agent.fps is None and agent.act(first_frame(in_parts)).tolist() == expected.tolist()
