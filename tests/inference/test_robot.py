"""A checkpoint holds all that lies between the robot's raw observation and its action."""

import json
import runpy
import shlex
import shutil
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import paceline
from paceline.cli.flags import parse_eval, parse_train
from paceline.data.lerobot.dataset import open_dataset
from paceline.envs.interface import EpisodeStart
from paceline.errors import UserError
from paceline.features import ACTION, ENV_STATE, STATE
from paceline.inference.loading import choose_weights, load_predictor
from paceline.rng import draw
from tests.eval.support import DRIFT
from tests.policies.vla.runs import write_base
from tests.policies.vla.tiny import write_vlm
from tests.training.robots import (
    EPISODES,
    JOIN,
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
from tests.training.support import ROOT, distance, flags, narrow_resnet, run, series, weights

SWAP = {TOP: WRIST, WRIST: TOP}
FRONT = {TOP: "observation.images.front"}
FORMS = {
    "resized": (dict, [RESIZE]),
    "joined": (in_parts, [JOIN]),
    "swapped": (renamed(SWAP), [as_flag("rename_map", SWAP)]),
    "unprefixed": (
        renamed({STATE: "state", TOP: "image"}),
        [as_flag("rename_map", {"state": STATE, "image": TOP})],
    ),
    "matrix": (lambda episode: episode | {STATE: episode[STATE].reshape(-1, 2, 2)}, []),
}


@pytest.fixture(autouse=True)
def _narrow():
    with narrow_resnet():
        yield


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return record(tmp_path_factory.mktemp("robot") / "data")


@pytest.fixture(scope="module")
def base(data):
    return run(flags(data, data.with_name("base"), "--steps=2", RESIZE))


def act(folder, observation, **options):
    return paceline.load_policy(folder, device="cpu", **options).act(observation)


def as_training_would(folder, arguments):
    """The first action for the first frame, by way of the loader."""
    config, saved = parse_train(arguments), choose_weights(str(folder))
    predictor = load_predictor(saved, saved.config, torch.device("cpu"))
    samples = open_dataset(config.dataset, rename_map=config.rename_map).samples(saved.config.windows())
    batch = predictor.processor.on_host(samples.gather(np.zeros(1, np.int64)))
    observed = {key: value for key, value in batch.items() if not key.startswith(ACTION)}
    with predictor.evaluating():
        noise = draw(predictor.policy.predict_draws(), seed=0, step=0, first=0, count=1)
        return predictor.actions(observed, noise)[0, 0].numpy()


def printed_flag(error, name):
    return next(word for word in shlex.split(str(error.value)) if word.startswith(f"--{name}="))


@pytest.mark.parametrize(("name", "kind"), [*((name, "act") for name in FORMS), ("resized", "diffusion")])
def test_the_agent_and_a_fine_tune_take_what_was_recorded(tmp_path, name, kind):
    form, extra = FORMS[name]
    data = record(tmp_path / "data", form, joints=None)
    arguments = flags(data, tmp_path / "run", "--steps=1", *extra, kind=kind)
    folder = run(arguments)
    np.testing.assert_allclose(
        act(folder, first_frame(form)), as_training_would(folder, arguments), atol=1e-6
    )
    recorded = first_frame(form).keys() - {"task"}
    assert paceline.load_policy(folder).features.keys() == recorded

    repeated = run(fine_tuning(data, folder, tmp_path / "repeated", *extra))
    bare = run(fine_tuning(data, folder, tmp_path / "bare"))
    assert distance(weights(bare), weights(repeated)) == 0
    np.testing.assert_array_equal(act(bare, first_frame(form)), act(repeated, first_frame(form)))


def test_a_vla_resizes_raw_frames_as_training_did(tmp_path, data):
    pretrained = write_base(tmp_path / "base", "smolvla", write_vlm(tmp_path / "vlm"))
    arguments = fine_tuning(data, pretrained, tmp_path / "run", RESIZE, "--policy.input_features=null")
    folder = run(arguments)
    np.testing.assert_allclose(act(folder, first_frame()), as_training_would(folder, arguments), atol=1e-6)
    sideways = first_frame() | {TOP: first_frame()[TOP].swapaxes(0, 1)}
    with pytest.raises(UserError, match=r"Pass uint8 \(48, 64, 3\)"):
        act(folder, sideways)


def test_a_caller_may_still_join_and_resize_by_itself(tmp_path):
    from paceline.images import resize

    folder = run(flags(record(tmp_path / "data", in_parts), tmp_path / "run", "--steps=1", JOIN, RESIZE))
    prepared = first_frame() | {key: resize(first_frame()[key], (24, 32)) for key in (TOP, WRIST)}
    np.testing.assert_array_equal(act(folder, prepared), act(folder, first_frame(in_parts)))
    with pytest.raises(UserError, match=r"state.arm has the shape \(1,\). The policy reads \(3,\)"):
        act(folder, first_frame(in_parts) | {"state.arm": np.zeros(1), "state.grip": np.zeros(3)})


def test_a_fine_tune_reorders_joints_and_its_agent_speaks_the_new_order(tmp_path, data, base):
    plain = run(fine_tuning(data, base, tmp_path / "plain"))
    arguments = fine_tuning(
        record_shuffled(tmp_path / "data"), shutil.copytree(base, tmp_path / "base"), tmp_path / "run"
    )
    folder = run(arguments)
    assert distance(weights(folder), weights(plain)) == 0
    np.testing.assert_array_equal(act(folder, first_frame(shuffled)), act(plain, first_frame())[SHUFFLE])
    assert paceline.load_policy(folder).joints[ACTION] == [JOINTS[place] for place in SHUFFLE]

    shutil.rmtree(tmp_path / "base")
    run(["--resume=true", f"--config_path={folder}", "--steps=3"])
    run(fine_tuning(data, base, plain, "--steps=3"))
    assert distance(weights(folder), weights(plain)) == 0


def test_other_joint_names_are_refused_with_two_remedies_that_work(tmp_path, data, base):
    plain = run(fine_tuning(data, base, tmp_path / "plain"))
    other = record(tmp_path / "data", shuffled, ["roll", "shoulder", "grip", "lift"])
    with pytest.raises(UserError, match="Only in the checkpoint: pan") as refusal:
        run(fine_tuning(other, base, tmp_path / "mapped"))
    mapped = run(fine_tuning(other, base, tmp_path / "mapped", printed_flag(refusal, "dataset.joint_map")))
    assert distance(weights(mapped), weights(plain)) == 0
    again = run(fine_tuning(other, mapped, tmp_path / "again"))
    assert distance(weights(again), weights(run(fine_tuning(data, plain, tmp_path / "plain again")))) == 0

    new = run(fine_tuning(other, base, tmp_path / "new", printed_flag(refusal, "dataset.new_robot")))
    unnamed = run(fine_tuning(record(tmp_path / "unnamed", shuffled, None), base, tmp_path / "by position"))
    assert distance(weights(new), weights(unnamed)) == 0 < distance(weights(new), weights(plain))
    with pytest.raises(UserError, match="names elbow, which the data doesn't have"):
        run(fine_tuning(other, base, tmp_path / "typo", as_flag("dataset.joint_map", {"elbow": "pan"})))


def mixing(folder, *sources):
    listed = [
        {name: str(value) if name == "root" else value for name, value in each.items()} for each in sources
    ]
    return [*flags("", folder, "--steps=2", RESIZE)[1:], as_flag("dataset.sources", listed)]


def test_a_mixture_matches_joints_and_each_of_its_robots_gets_its_own(tmp_path, data, caplog):
    def form(episode):
        return renamed(FRONT)(shuffled(episode))

    second = record(tmp_path / "second", form, [JOINTS[place] for place in SHUFFLE])
    own_names = {"root": second, "rename_map": {FRONT[TOP]: TOP}}
    plain = run(mixing(tmp_path / "plain", {"root": data}, {"root": record(tmp_path / "twin")}))
    folder = run(mixing(tmp_path / "run", {"root": data}, own_names))
    assert distance(weights(folder), weights(plain)) == 0
    expected = act(plain, first_frame())
    np.testing.assert_array_equal(act(folder, first_frame()), expected)
    np.testing.assert_array_equal(act(folder, first_frame(form)), expected[SHUFFLE])

    alike = run(mixing(tmp_path / "alike", {"root": data}, {"root": record_shuffled(tmp_path / "third")}))
    np.testing.assert_array_equal(act(alike, first_frame(shuffled), source=1), expected[SHUFFLE])
    np.testing.assert_array_equal(act(alike, first_frame(), source=0), expected)
    assert "source=N" not in caplog.text
    np.testing.assert_array_equal(act(alike, first_frame()), expected)
    assert "source=N" in caplog.text
    with pytest.raises(UserError, match="trained on 2 datasets"):
        act(alike, first_frame(), source=2)


def test_a_mixture_of_other_joint_names_needs_a_map_or_a_new_robot(tmp_path, data):
    other = record(tmp_path / "other", joints=["a", "b", "c", "d"])
    with pytest.raises(UserError, match='"new_robot":true in the entry of'):
        run(mixing(tmp_path / "run", {"root": data}, {"root": other}))
    declared = run(mixing(tmp_path / "run", {"root": data}, {"root": other, "new_robot": True}))
    joint_map = dict(zip("abcd", JOINTS, strict=True))
    mapped = run(mixing(tmp_path / "mapped", {"root": data}, {"root": other, "joint_map": joint_map}))
    assert series(declared) == series(mapped)


def test_the_frame_rate_travels(tmp_path, base, monkeypatch, capsys):
    faster = record(tmp_path / "data", fps=30)
    with pytest.raises(UserError, match="trained at 10 fps, and the data has 30") as refusal:
        run(fine_tuning(faster, base, tmp_path / "run"))
    folder = run(fine_tuning(faster, base, tmp_path / "run", printed_flag(refusal, "finetune.allow_new_fps")))
    assert [paceline.load_policy(each).fps for each in (base, folder)] == [10, 30]

    waits = []
    monkeypatch.setattr(sys, "argv", ["deploy.py", str(base), "--seconds=0.5"])
    example = runpy.run_path(str(ROOT / "examples/deploy.py"))["main"]
    example.__globals__["time"] = SimpleNamespace(monotonic=lambda: 0, sleep=waits.append)
    example()
    assert waits == [0.1] * 5
    sys.argv.append("--fps=30")
    with pytest.raises(SystemExit):
        example()
    assert "trained at 10 fps" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("scores_average", "part"), [(True, "pretrained_model_ema"), (False, "pretrained_model")]
)
def test_the_scored_weights_are_the_ones_used(tmp_path, data, scores_average, part):
    averaging = ["--ema.enable=true", "--ema.decay=0.9", as_flag("ema.use_for_eval", scores_average)]
    folder = run(flags(data, tmp_path / "run", RESIZE, "--steps=4", *averaging))
    assert distance(weights(folder), weights(folder, part="pretrained_model_ema")) > 0
    assert distance(weights(folder, part="policy"), weights(folder, part=part)) == 0
    still = ["--optimizer.lr=0", "--policy.optimizer_lr_backbone=0", "--steps=1"]
    for number, (path, meant) in enumerate(
        [(folder, part), (folder / "checkpoints/last/pretrained_model", "pretrained_model")]
    ):
        tuned = run(fine_tuning(data, path, tmp_path / str(number), *still))
        assert distance(weights(tuned), weights(folder, part=meant)) == 0
    (folder / "checkpoints/last/policy").unlink()
    assert choose_weights(str(folder / "checkpoints/last/policy")).folder.name == part


def test_eval_translates_the_simulator_and_reports_other_episodes_than_those_that_chose(tmp_path):
    rng = np.random.default_rng(0)
    episodes = [
        {STATE: each[STATE][:, :2], ACTION: each[ACTION][:, :2], "task": "drift"}
        | {"observation.goal.pose": rng.normal(size=(len(each[STATE]), 6)).astype(np.float32)}
        | {WRIST: each[WRIST][:, :8, :12]}
        for each in EPISODES
    ]
    data = record(tmp_path / "data", joints=["x", "y"], episodes=episodes)
    reversed_data = record(
        tmp_path / "reversed",
        lambda e: e | {key: e[key][:, ::-1] for key in (STATE, ACTION)},
        ["y", "x"],
        episodes=episodes,
    )
    changes = [as_flag("rename_map", {"observation.goal.pose": ENV_STATE}), "--dataset.image_size=[16,24]"]
    simulator = ["--env.type=gym", f"--env.task={DRIFT.task}", "--env.episode_length=5"]
    simulator += ["--eval.n_episodes=2", "--eval.use_async_envs=false", "--eval.n_videos=0"]
    first = run(flags(data, tmp_path / "first", "--steps=1", "--seed=1", *changes, *simulator))
    second = run(fine_tuning(reversed_data, first, tmp_path / "second", "--seed=2", *simulator))

    def chosen_on(folder):
        return json.loads(max(folder.glob("eval/*/eval_info.json")).read_text())["per_task"][0]["metrics"]

    def evaluated(*extra):
        config = parse_eval(
            [f"--policy.path={second}", f"--output_dir={tmp_path / 'eval'}", *simulator, *extra]
        )
        return paceline.evaluate(config)["per_task"][0]["metrics"]

    assert chosen_on(first)["seeds"] == chosen_on(second)["seeds"] == [10**9, 10**9 + 1]
    assert evaluated("--seed=1000000000")["sum_rewards"] == chosen_on(second)["sum_rewards"]
    reported = evaluated()
    assert reported["seeds"] == [1000, 1001]

    from paceline.envs.registry import open_simulator

    agent, world = paceline.load_policy(second), open_simulator(DRIFT)
    world.reset(EpisodeStart(1000))
    rewards = [world.step(agent.act(world.observe(agent.features))).reward for _ in range(5)]
    assert sum(rewards) == pytest.approx(reported["sum_rewards"][0], rel=1e-4)
