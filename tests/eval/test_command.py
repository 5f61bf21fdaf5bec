"""`paceline eval`, from flags to files."""

import json
import shutil
import socket
import subprocess
import sys

import av
import pytest

from paceline.cli.flags import parse_eval
from paceline.cli.main import main
from paceline.eval.run import evaluate
from tests.eval.support import DRIFT, DRIFT_NAMES, KEYPOINT_FEATURES, make_predictor, pusht_stats, save
from tests.training.support import stop_the_clock

IN_DRIFT = [
    "--env.type=gym",
    f"--env.task={DRIFT.task}",
    "--eval.n_episodes=2",
    "--eval.use_async_envs=false",
]


@pytest.fixture(scope="module")
def in_pusht(tmp_path_factory):
    predictor = make_predictor("diffusion", KEYPOINT_FEATURES, pusht_stats(KEYPOINT_FEATURES))
    folder = save(predictor, tmp_path_factory.mktemp("pusht") / "pretrained_model")
    return [f"--policy.path={folder}", "--env.type=pusht", "--env.episode_length=60", "--seed=20"]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run") / "checkpoints" / "000010"
    for seed, name in enumerate(("pretrained_model", "pretrained_model_ema")):
        save(make_predictor("diffusion", seed=seed), folder / name, rename_map=DRIFT_NAMES)
    return folder


def rewards(path, folder, *flags):
    info = evaluate(parse_eval([f"--policy.path={path}", *IN_DRIFT, f"--output_dir={folder}", *flags]))
    return info["per_task"][0]["metrics"]["sum_rewards"]


def per_episode(folder):
    metrics = json.loads((folder / "eval_info.json").read_text())["per_task"][0]["metrics"]
    return {name: metrics[name] for name in ("sum_rewards", "max_rewards", "successes", "seeds", "lengths")}


def test_two_ranks_score_as_one_does_and_film_the_same_episodes(in_pusht, tmp_path, capfd):
    flags = [*in_pusht, "--eval.n_episodes=5", "--eval.n_videos=2", "--env.visualization_width=96"]
    flags += ["--env.visualization_height=96"]
    main(["eval", *flags, f"--output_dir={tmp_path / 'one'}", "--eval.use_async_envs=false"])
    capfd.readouterr()
    main(["eval", *flags, f"--output_dir={tmp_path / 'two'}", "--nproc=2", "--eval.batch_size=2"])
    assert capfd.readouterr().out.count("95% interval") == 1

    episodes = per_episode(tmp_path / "two")
    assert episodes == per_episode(tmp_path / "one")
    assert json.loads((tmp_path / "one" / "eval_info.json").read_text())["per_task"][0]["task"] == "PushT-v0"
    assert episodes["seeds"] == [20, 21, 22, 23, 24]
    assert sum(episodes["sum_rewards"]) > 0
    info = json.loads((tmp_path / "two" / "eval_info.json").read_text())
    assert info["overall"]["avg_max_reward"] == pytest.approx(sum(episodes["max_rewards"]) / 5)
    assert info["per_group"]["pusht"]["pc_success_high"] == pytest.approx(43.45, abs=0.01)
    videos = sorted(map(str, (tmp_path / "two" / "videos").iterdir()))
    assert videos == info["overall"]["video_paths"]
    for path in videos:
        with av.open(path) as video:
            assert video.streams.video[0].frames == 61
    assert len(videos) == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    "launcher",
    [
        ["torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"],
        ["accelerate.commands.launch", "--multi_gpu", "--num_processes=2", "--main_process_port={port}"],
    ],
)
def test_a_foreign_launcher_with_more_ranks_than_episodes(launcher, in_pusht, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        launcher = [word.format(port=free.getsockname()[1]) for word in launcher]
    flags = [*in_pusht, "--eval.n_episodes=1", "--eval.n_videos=0"]
    subprocess.run(
        [sys.executable, "-m", *launcher, "-m", "paceline", "eval", *flags], cwd=tmp_path, check=True
    )
    (folder,) = tmp_path.glob("outputs/eval/*/*_pusht_diffusion")
    main(["eval", *flags, f"--output_dir={tmp_path}"])
    assert per_episode(folder) == per_episode(tmp_path)


def test_evaluations_that_start_in_one_second_keep_their_own_results(checkpoint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    stop_the_clock(monkeypatch)
    for seed in (10, 20):
        main(["eval", f"--policy.path={checkpoint}", *IN_DRIFT, f"--seed={seed}"])
    folders = sorted(tmp_path.glob("outputs/eval/*/*"))
    assert [per_episode(folder)["seeds"] for folder in folders] == [[10, 11], [20, 21]]


def test_a_checkpoint_means_its_average_and_a_folder_of_weights_means_itself(checkpoint, tmp_path):
    plain, averaged = (rewards(checkpoint / f"pretrained_model{end}", tmp_path) for end in ("", "_ema"))
    assert plain != averaged
    assert rewards(checkpoint, tmp_path) == averaged
    assert rewards(checkpoint, tmp_path, "--ema.use_for_eval=false") == plain
    assert rewards(checkpoint / "pretrained_model", tmp_path, "--ema.use_for_eval=true") == averaged


@pytest.mark.parametrize(
    "flag",
    [
        "--policy.n_action_steps=2",
        "--policy.noise_scheduler_type=DDIM",
        "--policy.num_inference_steps=5",
        "--accelerator.mixed_precision=bf16",
        "--policy.use_amp=true",
        "--seed=3",
    ],
)
def test_an_override_takes_effect(checkpoint, tmp_path, flag):
    assert rewards(checkpoint, tmp_path, flag) != rewards(checkpoint, tmp_path)


def test_scoring_again_in_one_folder_leaves_no_stale_video(in_pusht, tmp_path):
    for count in (2, 1):
        flags = ["--env.episode_length=2", "--eval.use_async_envs=false", f"--eval.n_episodes={count}"]
        main(["eval", *in_pusht, *flags, f"--output_dir={tmp_path}"])
        assert len(list(tmp_path.glob("videos/*"))) == count


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--ema.use_for_eval=true", "has no averaged weights"),
        ("--eval.n_videos=1", "has no render mode"),
        ("--env.task=Pendulum-v1", "actions of 2 numbers"),
        ("--env.task=tests.envs.toy_envs:BlindDrift-v0", "no display\nMend that, or do without videos"),
        ("--eval.n_episodes=0", "out of range"),
        ("--policy.down_dims=[8,32]", "shape"),
        ("--output_dir={weights}/config.json/out", "Can't write to"),
    ],
)
def test_a_mistake_exits_2_and_writes_nothing(checkpoint, tmp_path, capsys, flag, message):
    weights = shutil.copytree(checkpoint / "pretrained_model", tmp_path / "pretrained_model")
    flags = [f"--policy.path={weights}", *IN_DRIFT, f"--output_dir={tmp_path / 'out'}"]
    with pytest.raises(SystemExit) as exit_:
        main(["eval", *flags, flag.format(weights=weights)])
    assert exit_.value.code == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_a_simulator_without_success_gets_no_percentage(checkpoint, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("HOME", str(tmp_path))
    rewards(checkpoint, "~/scores", "--env.task=tests.envs.toy_envs:BlindDrift-v0", "--eval.n_videos=0")
    output = capsys.readouterr().out
    assert "BlindDrift-v0" in output
    assert "Reward " in output
    assert "%" not in output
    assert not json.loads((tmp_path / "scores" / "eval_info.json").read_text())["overall"]["reports_success"]
