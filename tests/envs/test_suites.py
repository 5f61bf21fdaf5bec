"""Meta-World for real, and what LIBERO refuses. tests/oracle and tests/libero compare both with LeRobot."""

import contextlib
import json
import os
import sys

import numpy as np
import pytest

from paceline.cli.flags import parse_eval
from paceline.cli.main import main
from paceline.compat.settings.train_config import _simulator
from paceline.config.evaluation import EnvConfig
from paceline.config.serialization import encode
from paceline.envs.interface import EpisodeStart
from paceline.envs.player import Episode
from paceline.envs.pool import Call, ProcessPool
from paceline.envs.registry import open_simulator, prepare_simulator
from paceline.envs.suites import libero_files
from paceline.envs.suites.metaworld import IMAGE
from paceline.envs.suites.metaworld_tasks import INSTRUCTIONS_FILE, trained_instructions
from paceline.errors import UserError
from paceline.features import ENV_STATE
from tests.mock_hub import serve_hub
from tests.training.support import flags, run, series

NUMBERS = "--env.obs_type=environment_state_agent_pos"


def test_mt10_is_a_list_of_tasks_and_a_part_of_it_keeps_its_one_hot():
    whole, part = (open_simulator(EnvConfig("metaworld", "MT10", ids)) for ids in (None, [3, 1]))
    assert len(whole.spec.tasks) == 10
    assert [(task.name, task.group, task.id) for task in part.spec.tasks] == [
        ("push-v3", "MT10", 1),
        ("door-open-v3", "MT10", 3),
    ]
    seen = []
    for simulator, task in ((whole, 3), (part, 1), (part, 0)):
        simulator.reset(EpisodeStart(5, task))
        seen.append(simulator.observe([ENV_STATE])[ENV_STATE])
    np.testing.assert_array_equal(seen[0], seen[1])
    assert seen[0][36:39].any()  # the goal
    assert seen[1][39:].sum() == seen[2][39:].sum() == 1
    assert seen[1][39:].argmax() != seen[2][39:].argmax()


@pytest.mark.slow
def test_pictures_have_the_size_asked_for_and_outlast_another_tasks_scene():
    sizes = {"observation_height": 32, "observation_width": 48}
    config = EnvConfig("metaworld", "MT10", obs_type="pixels_task", kwargs={"fast_render": True}, **sizes)
    with contextlib.closing(ProcessPool(config, 1)) as pool:

        def look(slot, task):
            start = Call(slot, "start", (Episode(EpisodeStart(0, task)), [IMAGE, ENV_STATE], 1))
            ((prompt, (frame,)),) = pool.run([start])
            return prompt, frame

        prompt, first = look(0, 0)
        assert (prompt, first[IMAGE].shape, first[ENV_STATE].shape) == ("reach", (32, 48, 3), (50,))
        assert first[IMAGE].std() > 10
        look(1, 1), look(1, 3)
        np.testing.assert_equal(look(0, 0)[1], first)


@pytest.mark.slow
def test_a_policy_trains_on_recorded_experts_and_is_scored_by_task(tmp_path, capsys):
    env = ["--env.type=metaworld", "--env.task=MT10", "--env.task_ids=[0,5]", NUMBERS]
    main(
        ["record", *env, f"--dataset.root={tmp_path / 'data'}", "--dataset.num_episodes=2", "--num_workers=1"]
    )
    scored = ["--env.episode_length=5", "--eval.n_episodes=2", "--eval.n_videos=0", "--eval.batch_size=1"]
    run(flags(tmp_path / "data", tmp_path / "run", *env, *scored, "--steps=1"))
    assert series(tmp_path / "run", "eval/pc_success/MT10/drawer-close-v3") == [0]
    assert "0.0% (  0.0 to  65.8)  0 of 2  5 drawer-close-v3" in capsys.readouterr().out
    # Another task of the suite is observed in the same way.
    config = parse_eval([f"--policy.path={tmp_path / 'run'}", "--env.task=push-v3"])
    assert config.env == EnvConfig("metaworld", "push-v3", obs_type=NUMBERS.partition("=")[2])
    theirs = json.loads((tmp_path / "run/checkpoints/last/pretrained_model/train_config.json").read_text())
    assert theirs["env"] is None  # which LeRobot would refuse


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"task": "push-v2"}, "such as push-v3, or one of: easy, .*MT10"),
        ({"task": "MT10,push-v3"}, "push-v3 in both MT10 and push-v3"),
        ({"task": " , "}, "names nothing"),
        ({"task": "hard", "task_ids": [6]}, "ids from 0 to 5"),
        ({"task": "hard", "task_ids": []}, "ids from 0 to 5"),
        ({"obs_type": "state"}, "environment_state_agent_pos"),
        ({"kwargs": {"fast": True}}, "takes: fast_render"),
        ({"kwargs": {"fast_render": "no"}}, "Give a bool"),
        ({"control_mode": "absolute"}, "doesn't take --env.control_mode"),
    ],
)
def test_meta_world_refuses_wrong_settings(settings, message):
    with pytest.raises(UserError, match=message):
        open_simulator(EnvConfig("metaworld", **settings))


@pytest.mark.parametrize(("obs_type", "is_kept"), [(None, True), ("pixels", True), ("pixels_task", False)])
def test_lerobots_train_config_has_only_observations_that_it_knows(obs_type, is_kept):
    assert bool(_simulator(encode(EnvConfig("metaworld", obs_type=obs_type)))) == is_kept


PAIR = ["push-v3", "door-open-v3"]
SENTENCES = {"push-v3": "Shove.", "door-open-v3": "Sesame!", "reach-v3": "There."}


@pytest.fixture
def lerobots_file(tmp_path, monkeypatch):
    """In an installed LeRobot that can't be imported."""
    (file := tmp_path / "lerobot/sim/integrations/metaworld_config.json").parent.mkdir(parents=True)
    file.write_text(json.dumps({"TASK_DESCRIPTIONS": SENTENCES}))
    (tmp_path / "lerobot/__init__.py").write_text("raise SystemExit")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "lerobot", raising=False)
    monkeypatch.delenv(INSTRUCTIONS_FILE, raising=False)
    return file


@pytest.mark.parametrize(
    ("trained", "given", "needs_the_file"),
    [
        ([], ["Shove.", "Sesame!"], True),  # a checkpoint of LeRobot's
        (["Sesame!", "Shove."], ["Shove.", "Sesame!"], True),
        (["There."], ["Shove.", "Sesame!"], True),
        (["Shove.", "door open"], ["Shove.", "door open"], True),
        (["push", "Fold the towel."], ["push", "door open"], True),
        (["push", "door open", "Fold the towel."], ["push", "door open"], False),
        (["reach"], ["push", "door open"], False),
    ],
)
def test_a_policy_gets_the_wording_of_its_data_or_is_refused(
    lerobots_file, monkeypatch, trained, given, needs_the_file
):
    assert trained_instructions(PAIR, trained) == given
    copy = lerobots_file.rename(lerobots_file.with_name("copy.json"))
    if needs_the_file:
        with pytest.raises(UserError, match=f"install LeRobot 0.7.1, or set {INSTRUCTIONS_FILE}"):
            trained_instructions(PAIR, trained)
        monkeypatch.setenv(INSTRUCTIONS_FILE, str(copy))
    assert trained_instructions(PAIR, trained) == given


def test_an_unknown_wording_and_a_wrong_file_are_refused(lerobots_file, monkeypatch):
    with pytest.raises(UserError, match="such as 'Push!', which are neither"):
        trained_instructions(PAIR, ["Push!"])
    with pytest.raises(UserError, match="has no instruction for soccer-v3"):
        trained_instructions(["soccer-v3"], [])
    lerobots_file.write_text(json.dumps(SENTENCES))
    for path in (lerobots_file, lerobots_file.parent):
        monkeypatch.setenv(INSTRUCTIONS_FILE, str(path))
        with pytest.raises(UserError, match="is no file with a sentence for each task"):
            trained_instructions(PAIR, [])


@pytest.fixture
def libero(tmp_path, monkeypatch):
    """The files that are read before LIBERO is imported."""
    package = tmp_path / "site/libero/libero"
    for folder in ("bddl_files", "benchmark"):
        (package / folder).mkdir(parents=True)
    (package.parent / "__init__.py").touch()
    (package / "benchmark/libero_suite_task_map.py").write_text("libero_task_map = {'libero_10': ['a', 'b']}")
    monkeypatch.syspath_prepend(tmp_path / "site")
    monkeypatch.setenv(libero_files.ASSETS, "")
    monkeypatch.setattr(libero_files, "version", lambda _: "3.3.7")
    return lambda **settings: prepare_simulator(EnvConfig("libero", init_states=False, **settings))


@pytest.mark.parametrize("version", ["3.4.0", "3.10.1"])
def test_a_mujoco_that_moves_liberos_start_states_is_refused(libero, monkeypatch, version):
    monkeypatch.setattr(libero_files, "version", lambda _: version)
    with pytest.raises(UserError, match=rf"MuJoCo {version} moves .* 'mujoco<3.4'"):
        libero()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"task": "libero_100"}, "some of libero_spatial"),
        ({"task_ids": [2]}, "ids from 0 to 1"),
        ({"camera_name": "agentview"}, "Use agentview_image"),
        ({"camera_name_mapping": {"agentview_image": "image2"}}, "two cameras one name"),
    ],
)
def test_libero_refuses_wrong_settings_before_any_download(libero, settings, message):
    with pytest.raises(UserError, match=message):
        libero(**settings)


def test_liberos_assets_come_from_a_chosen_folder_or_else_the_hub(libero, tmp_path, monkeypatch):
    for name in libero_files._ASSET_FOLDERS:
        (tmp_path / "assets" / name).mkdir(parents=True)
        (tmp_path / "assets" / name / "thing.xml").write_text(name)
    with serve_hub(tmp_path) as hub:
        with pytest.raises(UserError, match=r"(?s)can't be downloaded.*Set PACELINE_LIBERO_ASSETS"):
            libero()
        hub.publish("lerobot/libero-assets", tmp_path / "assets", repo_type="dataset")
        libero()
    assert os.environ[libero_files.ASSETS] != str(tmp_path / "assets")
    assert (libero_files.find_assets() / "scenes/thing.xml").read_text() == "scenes"
    monkeypatch.setenv(libero_files.ASSETS, str(tmp_path))
    with pytest.raises(UserError, match="lacks scenes/"):
        libero()


def test_without_libero_the_extra_is_named(monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda _: None)
    with pytest.raises(UserError, match=r"pip install 'paceline\[libero\]'"):
        prepare_simulator(EnvConfig("libero"))
