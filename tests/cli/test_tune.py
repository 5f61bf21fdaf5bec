"""`paceline tune`, as a command on a CPU, and the parts of it that only a GPU would reach."""

import json
import shlex
import subprocess
import sys
from unittest import mock

import pytest

from paceline.cli import tune
from paceline.cli.flags import parse_train
from paceline.cli.main import main
from paceline.training import checkpointer
from paceline.training.speedups.isolation import Disagreement, Outcome
from paceline.training.speedups.trial import Result
from paceline.training.tune import tuning
from paceline.training.tune.batch_search import search_batch
from paceline.training.tune.installation import check_resume
from tests.training.support import ROOT, flags, run

NO_COMPILER = "--accelerator.compile.enable=false"


def command(*arguments):
    return subprocess.run(
        [sys.executable, "-m", "paceline", "tune", *arguments], cwd=ROOT, capture_output=True, text=True
    )


@pytest.mark.slow
def test_one_object_with_flags_that_train_takes(vectors, tmp_path):
    folder = tmp_path / "it's a $run"
    finished = command("--json", *flags(vectors, folder, "--minutes", "30", "--tensorboard.enable=true"))
    report = json.loads(finished.stdout)
    assert finished.returncode == 0 and not folder.exists()
    assert {"plain, fp32", "plain, bf16"} < {row["name"] for row in report["variants"]}
    assert any(row["name"].startswith("compilation") for row in report["variants"])
    for row in report["variants"]:
        assert row["status"] == "ok" and 0 <= row["data_wait"] <= 1
        assert min(row["samples_per_s"], row["peak_memory_gb"], row["expected_s"]) > 0
    assert report["checks"]["save_and_resume"]["detail"].endswith("bit for bit")
    assert (
        report["largest_batch"]["size"] > 8 and NO_COMPILER in report["flags"]
    )  # six steps repay no compiler
    assert run(shlex.split(report["flags"])) == folder


@pytest.mark.slow
def test_two_ranks_are_tuned_and_tested(vectors, tmp_path):
    finished = command(*flags(vectors, tmp_path / "run", "--nproc=2", NO_COMPILER, "--minutes=30"))
    assert finished.returncode == 0, finished.stderr
    for text in ("DDP on 2 ranks", "ok: gloo sums over 2 ranks", "bit for bit", "samples/s", "largest batch"):
        assert finished.stdout.count(text) == 1
    assert parse_train(shlex.split(finished.stdout.splitlines()[-1])[2:]).nproc == 2


@pytest.fixture
def scripted(vectors, tmp_path, capfd):
    """The command, with its other jobs in this process, and each trial's result from a function of the trial."""

    def here(_world, job, _limit_s):
        return Outcome("ok", value="fine" if job.func is check_resume else job())

    def scripted(result_of, *extra):
        def run_trial(_world, trial, *_):
            result = result_of(trial)
            return result, object() if result.status == "ok" else None

        code = 0
        with (
            mock.patch.multiple(tuning, run_isolated=here, run_trial=run_trial),
            mock.patch("paceline.training.tune.survey._sample_gb", return_value=0.01),
        ):
            try:
                main(["tune", *flags(vectors, tmp_path / "run", "--steps=100000", *extra), "--json"])
            except SystemExit as error:
                code = error.code
        return code, json.loads(capfd.readouterr().out)

    return scripted


def ok(step_s):
    fed = {"first_step_s": 2 * step_s, "later_step_s": 2 * step_s, "later_wait_s": step_s}
    return Result("ok", step_s=step_s, peak_gb=1.0, capacity_gb=10.0, **fed)


@pytest.mark.parametrize(
    ("bf16_s", "extra", "best"),
    [(0.095, (), "fp32"), (0.05, (), "bf16"), (0.05, ("--accelerator.mixed_precision=no",), "fp32")],
)
def test_another_precision_must_gain_much_and_be_left_open(scripted, bf16_s, extra, best):
    def result_of(trial):
        step_s = bf16_s if trial.config.accelerator.mixed_precision == "bf16" else 0.1
        return ok(step_s / 2 if trial.variant.switches else step_s)

    code, report = scripted(result_of, *extra)
    assert (code, report["best"]) == (0, f"compilation, {best}")
    accelerator = parse_train(shlex.split(report["flags"])).accelerator
    assert accelerator.compile.enable is True and (accelerator.mixed_precision == "bf16") == (best == "bf16")
    assert report["expected_s"] == pytest.approx(100_000 * (bf16_s if best == "bf16" else 0.1))
    assert report["variants"][0]["samples_per_s"] == pytest.approx(8 / 0.2)
    assert report["largest_batch"]["size"] == pytest.approx(8 + 820, abs=1)


def test_a_batch_that_doesnt_fit_is_split_and_the_training_stays_the_same(scripted):
    code, report = scripted(
        lambda trial: ok(0.1) if trial.config.batch_size <= 4 else Result("out of memory"), "--batch_size=12"
    )
    config = parse_train(shlex.split(report["flags"]))
    assert (code, config.batch_size, config.accelerator.gradient_accumulation.steps) == (0, 3, 4)


def test_a_failure_is_reported_without_secrets(scripted, monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", "0123456789abcdef")
    secrets = ["0123456789abcdef", "hunter2", "hf_" + "a" * 30, "s3cr3t"]
    said = f"denied: {secrets[0]} at https://me:{secrets[1]}@hub.example with {secrets[2]}"
    typed = ["--env.type=demo", f'--env.kwargs={{"api_key": "{secrets[3]}"}}', "--job_name=the secret token"]
    code, report = scripted(lambda trial: Result("crashed", said), *typed)
    assert (code, report["best"], report["variants"][0]["status"]) == (1, None, "crashed")
    assert not [secret for secret in secrets if secret in json.dumps(report)]
    assert parse_train(shlex.split(report["flags"])).job_name == "the secret token"
    assert "--env.kwargs" in report["notes"][0]


def test_a_tokenizer_is_no_secret():
    names = ("policy.tokenizer_max_length", "policy.add_image_special_tokens", "policy.num_tokens")
    words = {name: f"--{name}=1" for name in names}
    report = tune._finished({"changes": {}, "notes": [], "variants": [], "checks": {}}, words)
    assert report["flags"].split() == list(words.values())


@pytest.mark.parametrize(
    ("static_gb", "sample_gb", "hidden_limit"), [(1, 0.1, None), (60, 0.5, None), (1, 0.1, 300)]
)
def test_the_largest_batch_has_been_seen_to_fit(static_gb, sample_gb, hidden_limit):
    most, fitted = hidden_limit or int((73 - static_gb) / sample_gb), []

    def peak_gb(size):
        fitted.extend([size] * (size <= most))
        return static_gb + size * sample_gb if size <= most else None

    found = search_batch(8, static_gb + 8 * sample_gb, 73, peak_gb, lambda: True)
    assert found == max(fitted) and found >= 0.85 * most


def test_the_test_of_a_resume_can_fail(vectors, tmp_path):
    config = parse_train(flags(vectors, tmp_path / "unused"))
    assert check_resume(config, tmp_path / "sound").endswith("bit for bit")
    with (
        mock.patch.object(checkpointer, "fill"),
        pytest.raises(Disagreement, match="updates after a resume differ"),
    ):
        check_resume(config, tmp_path / "forgetful")
    assert not (tmp_path / "unused").exists()


def test_a_small_model_stands_in_for_a_vla(tmp_path):
    config = parse_train(["--policy.type=pi0", "--dataset.root=unused", "--policy.device=cpu"])
    assert check_resume(config, tmp_path) == "a small model was saved and resumed, bit for bit"


def test_a_mistake_is_refused_at_once(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["tune", "--policy.type=act", "--dataset.root=x", "--stepz=3"])
    assert "Did you mean --steps?" in capsys.readouterr().err
