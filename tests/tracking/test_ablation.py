"""The table of scores, read back from the files that `paceline report` writes."""

import csv
import json
import shutil
import subprocess

import pytest

from paceline.cli import report
from paceline.cli.main import main
from paceline.config.evaluation import EnvConfig
from paceline.config.optimizer import OptimizerConfig
from paceline.demo.record import record_demonstrations
from paceline.errors import UserError
from paceline.policies.act.config import ACTConfig
from paceline.policies.diffusion.config import DiffusionConfig
from tests.tracking.runs import make_run, write_json, write_rollouts, write_video
from tests.training.support import flags, narrow_resnet, run

SUCCESS = "eval/pc_success"
HOSTILE = '=1+1 \\input{x} 50% $a_b^c & #1 ~ <|> [2]*--"q",\nnext'


def table(tmp_path, *folders):
    files = [
        f"--{flag}={tmp_path}/table.{end}"
        for flag, end in (("output", "html"), ("csv", "csv"), ("latex", "tex"))
    ]
    report.run([*map(str, folders), *files])
    with (tmp_path / "table.csv").open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def settings_shown(rows):
    return [name for name in list(rows[0])[5:] if not name.endswith((" mean", " std", " n"))]


def scored(*successes):
    return [{"step": 10 * (1 + i), SUCCESS: each} for i, each in enumerate(successes)]


def test_seeds_are_grouped_with_their_best_and_final_scores(tmp_path):
    slow, fast = OptimizerConfig(lr=1e-4), OptimizerConfig(lr=1e-3)
    runs = [
        make_run(tmp_path / "a1", scored(10, 60, 40), optimizer=slow, seed=1),
        make_run(tmp_path / "b1", scored(5, 20, 30), optimizer=fast, seed=1),
        make_run(
            tmp_path / "a2", scored(80, 30, 50), optimizer=slow, seed=2, job_name="x", nproc=1, log_freq=3
        ),
        make_run(tmp_path / "a3", [{"step": 5, "loss": 1.0}], optimizer=slow, seed=3, num_workers=0),
    ]
    first, second = rows = table(tmp_path, *runs)
    assert settings_shown(rows) == ["optimizer.lr"]
    assert list(first.values())[:6] == ["a1; a2; a3", "train", "1; 2; 3", "3", "5", "0.0001"]
    numbers = [float(value) for value in list(first.values())[6:]]
    assert numbers == pytest.approx([70, 200**0.5, 2, 45, 50**0.5, 2])
    assert list(second.values())[6:] == ["30.0", "", "1"] * 2
    assert (tmp_path / "table.tex").read_text().splitlines()[3:8] == [
        r" &  & \multicolumn{2}{c}{Success, \%} \\",
        r"optimizer.lr & n & best & final \\",
        r"\midrule",
        r"0.0001 & 3 & 70.0 $\pm$ 14.1 (n=2) & 45.0 $\pm$ 7.1 (n=2) \\",
        r"0.001 & 1 & 30.0 & 30.0 \\",
    ]


def test_a_suites_best_is_that_of_the_best_step_and_an_errors_is_its_least(tmp_path):
    rows = [
        {"step": 1, SUCCESS: 50, f"{SUCCESS}/a": 90, f"{SUCCESS}/a/lift": 80, "val/action_error": 0.3},
        {"step": 2, SUCCESS: 60, f"{SUCCESS}/a": 70, f"{SUCCESS}/a/lift": 40, "val/action_error": None},
    ]
    (row,) = table(tmp_path, make_run(tmp_path / "run", rows))
    names = [f"{SUCCESS}/a best", f"{SUCCESS}/a/lift best", "val/action_error best"]
    assert [row[f"{name} mean"] for name in names] == ["70.0", "40.0", "0.3"]
    assert "val/action_error final mean" not in row
    assert "lift" not in (tmp_path / "table.tex").read_text()


@pytest.mark.parametrize(
    ("change", "shown"),
    [
        ({"steps": 5}, ["steps"]),
        ({"global_batch_size": 5}, ["global_batch_size"]),
        ({"env": EnvConfig("pusht", episode_length=9)}, ["env.episode_length"]),
        ({"env": EnvConfig("pusht", visualization_width=99)}, []),
        ({"policy": ACTConfig(use_relative_actions=True)}, ["policy.use_relative_actions"]),
        ({"policy": ACTConfig(device="cpu")}, []),
        ({"nproc": 2, "batch_size": 4}, []),
    ],
)
def test_only_what_bears_on_a_score_parts_two_runs(tmp_path, change, shown):
    base = {"env": EnvConfig("pusht"), "global_batch_size": 8}
    rows = table(
        tmp_path, make_run(tmp_path / "a", [], **base), make_run(tmp_path / "b", [], **base | change)
    )
    assert (len(rows), settings_shown(rows)) == (1 + len(shown), shown)


def test_two_kinds_of_policy_dont_list_each_others_settings(tmp_path):
    policies = (ACTConfig(), DiffusionConfig(), DiffusionConfig(kernel_size=3))
    shown = settings_shown(
        table(tmp_path, *(make_run(tmp_path / str(i), [], p) for i, p in enumerate(policies)))
    )
    assert {"policy.type", "policy.kernel_size", "policy.n_action_steps"} <= {*shown}
    assert not {"policy.dim_model", "policy.horizon"} & {*shown}


def test_what_only_comes_with_a_switch_or_an_optimizer_gets_no_column(tmp_path):
    def shown(*changes):
        runs = (make_run(tmp_path / str(place), [], **change) for place, change in enumerate(changes))
        return settings_shown(table(tmp_path, *runs))

    plain = {"policy": ACTConfig(), "optimizer": OptimizerConfig("adamw")}
    relative = {"policy": ACTConfig(use_relative_actions=True, relative_exclude_joints=[])}
    relative["optimizer"] = OptimizerConfig("muon", momentum=0.9)
    assert shown(plain, relative) == ["policy.use_relative_actions", "optimizer.type"]
    assert "optimizer.lr" in shown(plain, {"optimizer": OptimizerConfig("muon", lr=0.1)})
    other = {
        "policy": ACTConfig(use_relative_actions=True),
        "optimizer": OptimizerConfig("muon", momentum=0.5),
    }
    assert {"policy.relative_exclude_joints", "optimizer.momentum"} < {*shown(plain, relative, other)}


def test_a_baseline_from_lerobot_shows_what_differs_and_not_all_that_lerobot_has(tmp_path):
    ours = json.loads(
        (make_run(tmp_path / "run", [], steps=9, global_batch_size=16) / "config.json").read_text()
    )
    theirs = {"steps": 9, "seed": 1, "batch_size": 8, "parallelism": {"dp_replicate": 2, "dp_shard": 1}}
    theirs |= {"policy": ours["policy"] | {"kl_weight": 1}, "job": {"timeout": "2d"}, "ema": None}
    for name, training in (("a", ours), ("b", theirs), ("c", theirs | {"job": {"timeout": "1d"}})):
        write_rollouts(tmp_path / name, {("toy", "reach"): [1, 0]}, filmed=0)
        asked = {"checkpoint": "000009/pretrained_model", "training": training}
        write_json(tmp_path / name / "eval_config.json", asked | {"policy": {"pretrained_path": "run"}})
    shown = {*settings_shown(table(tmp_path, tmp_path / "a", tmp_path / "b"))}
    assert {"trainer", "policy.kl_weight"} <= shown
    assert not {"job.timeout", "batch_size", "global_batch_size", "nproc"} & shown
    assert "job.timeout" in settings_shown(table(tmp_path, *(tmp_path / name for name in "abc")))


def test_a_run_from_before_a_setting_has_its_default(tmp_path):
    old, new = (make_run(tmp_path / name, [], seed=seed) for seed, name in enumerate(("old", "new")))
    config = json.loads((old / "config.json").read_text())
    del config["policy"]["use_relative_actions"], config["tf32"]
    write_json(old / "config.json", config)
    assert len(table(tmp_path, old, new)) == 1


def hostile_runs(tmp_path):
    envs = (EnvConfig("pusht", prompt=HOSTILE), EnvConfig("pusht", prompt="[1] plain"))
    rows = [{"step": 1, SUCCESS: 5, f"{SUCCESS}/@a_b": 5}]
    return [make_run(tmp_path / name, rows, env=env) for name, env in zip(("@a", "-b"), envs, strict=True)]


def test_text_stays_text(tmp_path):
    rows = table(tmp_path, *hostile_runs(tmp_path))
    assert [(row["runs"], row["env.prompt"]) for row in rows] == [
        ("'@a", f"'{HOSTILE}"),
        ("'-b", "[1] plain"),
    ]
    latex = (tmp_path / "table.tex").read_text()
    assert r"=1+1 \textbackslash{}input\{x\} 50\% \$a\_b\textasciicircum{}c \& \#1 " in latex
    assert "{[}2{]}{*}-{}-" in latex
    assert "\n{[}1{]} plain & 1 & 5.0" in latex


@pytest.mark.slow
def test_latex_typesets_the_table(tmp_path):
    pdflatex = shutil.which("pdflatex") or pytest.skip("needs pdflatex and booktabs")
    table(tmp_path, *hostile_runs(tmp_path))
    paper = r"\documentclass{article}\usepackage{booktabs}\begin{document}\input{table}\end{document}"
    (tmp_path / "paper.tex").write_text(paper)
    done = subprocess.run([pdflatex, "-halt-on-error", "paper"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


def test_evaluations_are_grouped_by_how_their_checkpoints_were_trained(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    record_demonstrations(tmp_path / "data", EnvConfig("demo"), range(3))
    for name, extra in {"a1": "--seed=1", "a2": "--seed=2", "b1": "--policy.kl_weight=1"}.items():
        run(flags("data", name, "--steps=1", extra))
    play = ["eval", "--env.type=demo", "--eval.n_episodes=2", "--eval.n_videos=0", "--policy.path=a1"]
    with narrow_resnet():
        main([*play, "--compare=[a2,b1]", "--output_dir=all"])
        main([*play, "--policy.n_action_steps=2", "--output_dir=sooner"])
    for name in ("a1", "a2", "b1"):
        shutil.rmtree(name)

    rows = table(tmp_path, "all", "sooner")
    assert [(row["runs"], row["seeds"]) for row in rows] == [
        ("0_a1; 1_a2", "1; 2"),
        ("2_b1", "1000"),
        ("sooner", "1"),
    ]
    assert settings_shown(rows) == ["policy.n_action_steps", "policy.kl_weight"]
    overall = [
        json.loads((tmp_path / f"all/{name}/eval_info.json").read_text())["overall"]
        for name in ("0_a1", "1_a2")
    ]
    mean = sum(each["avg_max_reward"] for each in overall) / 2
    assert float(rows[0]["eval/avg_max_reward final mean"]) == pytest.approx(mean)
    assert (tmp_path / "table.html").read_text().count("This may be chance") == 3


@pytest.mark.parametrize(
    ("change", "shown"),
    [
        ({"latency": {"steps": 3}}, ["evaluation.latency.steps"]),
        ({"seed": 1001}, ["evaluation.seed"]),  # nearly the same episodes, whose spread would say nothing
        ({"eval": {"n_episodes": 9}}, ["eval.n_episodes"]),
        ({"nproc": 2, "output_dir": "b", "compare": ["c"]}, []),
    ],
)
def test_evaluations_are_parted_by_their_own_settings_too(tmp_path, change, shown, caplog):
    asked = {"checkpoint": "run/000100/pretrained_model", "training": {"seed": 1}, "seed": 1000}
    asked |= {"policy": {"type": "act", "pretrained_path": "run"}, "latency": {"steps": 0}}
    for name, own in (("a", {}), ("b", change)):
        write_rollouts(tmp_path / name, {("toy", "reach"): [1, 0]}, filmed=0)
        write_json(tmp_path / name / "eval_config.json", asked | own)
    rows = table(tmp_path, tmp_path / "a", tmp_path / "b")
    assert (len(rows), settings_shown(rows)) == (1 + len(shown), shown)
    assert ("has a seed twice" in caplog.text) == (not shown)


def test_held_out_errors_are_scores_too(tmp_path):
    write_json(tmp_path / "held/held_out.json", {"metrics": {"val/action_error": 0.25}})
    (row,) = table(tmp_path, tmp_path / "held")
    assert row["val/action_error final mean"] == "0.25"


def test_evaluations_of_unknown_checkpoints_stay_apart(tmp_path):
    folders = [write_rollouts(tmp_path / name, {("toy", "reach"): [1, 0]}, filmed=0) for name in "ab"]
    assert [row[f"{SUCCESS} final mean"] for row in table(tmp_path, *folders)] == ["50.0", "50.0"]


def test_no_video_comes_from_outside_the_folder(tmp_path):
    folder = write_rollouts(tmp_path / "scored", {("toy", "reach"): [0]})
    info = json.loads((file := folder / "eval_info.json").read_text())
    outside = [write_video(tmp_path / "videos/eval_episode_0.mp4"), "videos/../eval_episode_0.mp4"]
    write_video(folder / "eval_episode_0.mp4")
    info["per_task"][0] |= {"failure_video": None}
    info["per_task"][0]["metrics"]["video_paths"] = list(map(str, outside))
    write_json(file, info)
    table(tmp_path, folder)
    assert "<video" not in (tmp_path / "table.html").read_text()


def test_mistakes_are_named(tmp_path):
    write_json(tmp_path / "scored/eval_info.json", {"per_task": [{}]})
    with pytest.raises(UserError, match=r"eval_info\.json is damaged"):
        table(tmp_path, tmp_path / "scored")
    folder = str(make_run(tmp_path / "run", []))
    with pytest.raises(UserError, match="name the same file"):
        report.run([folder, f"--csv={folder}/report.html"])
    with pytest.raises(UserError, match="Choose another --latex"):
        report.run([folder, f"--latex={folder}"])
