"""Whole runs whose trials are real processes, which really crash, hang, run out of memory and go wrong."""

import json
import threading
from dataclasses import replace
from functools import partial

import pytest
import torch

import paceline
from paceline.cli.flags import parse_train
from paceline.distributed.world import join_world
from paceline.launch.supervisor import run_on_ranks
from paceline.training.setup.user_inputs import UserInputs
from paceline.training.speedups import verdicts
from paceline.training.speedups.rehearsal import rehearse
from paceline.training.speedups.trial import Trial
from paceline.training.speedups.variants import VARIANTS
from tests.api.support import settings
from tests.data.streaming.support import write_uneven
from tests.mock_hub import serve_hub
from tests.training.speedups.support import Faulty, SluggishConfig, Taped, trials_of
from tests.training.support import FSDP, around_steps, assert_identical, flags, run, series


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def verdict(folder):
    return json.loads((folder / "checkpoints/last/training_state/state.json").read_text())["speedups"]


def files(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*"))


def soon(variant, plain):
    return max(25, 2 * plain.trial_s) if variant.name == "hang" else 600


class Counter(paceline.Callback):
    def __init__(self):
        self.steps, self.lock = 0, threading.Lock()  # which no process could be given

    def on_step(self, run):
        self.steps += 1


def sluggish(data, folder, counter):
    config = settings(
        folder, policy=SluggishConfig(), dataset=paceline.DatasetConfig(root=str(data)), steps=8
    )
    config.optimizer.lr = 2**-6
    return paceline.train(config, callbacks=[counter])


@pytest.mark.slow
def test_a_run_outlives_every_fault_and_takes_the_variant_that_works(vectors, tmp_path):
    faults = {
        "crash": "crashed (Segmentation fault",
        "hang": "timed out",
        "memory": "out of memory",
        "raise": "failed (RuntimeError: no kernel image is available)",
        1.01: "disagrees (its gradients differ by 1.00%",
    }
    plain, counter = sluggish(vectors, tmp_path / "plain", Counter()), Counter()
    with trials_of(
        *(Faulty(str(each), fault=each) for each in faults), Taped("graphs"), limit_s=soon, steps_left=10_000
    ):
        tried = sluggish(vectors, tmp_path / "tried", counter)
    assert verdict(tried)["variant"] == "graphs" and min(series(tried, "time/graph_s")) > 0
    for fault, said in faults.items():
        assert f"{fault}: {said}" in verdict(tried)["reason"]
    assert_identical(tried, plain)
    assert files(tried) == files(plain) and counter.steps == 8
    assert not (tmp_path / "cache/paceline/speedups").exists()  # a user's code may change


class Items:
    def __init__(self, holds=None):
        self.holds = holds

    def __len__(self):
        return 16

    def __getitem__(self, index):
        return {"observation.state": torch.full((3,), index / 16), "action": torch.randn(16, 2)} | {
            "action_is_pad": torch.zeros(16, dtype=torch.bool)
        }


def test_data_that_cant_be_copied_trains_on_the_plain_path(tmp_path, capsys):
    with trials_of(Taped("graphs")):
        config = settings(tmp_path / "run", policy=SluggishConfig(), steps=1)
        folder = paceline.train(config, dataset=Items(threading.Lock()))
    assert verdict(folder)["variant"] == "plain" and "can't be copied" in capsys.readouterr().err


@pytest.mark.slow
def test_a_given_policy_and_dataset_are_tried_as_copies(tmp_path):
    def train(name):
        features = {"observation.state": paceline.Feature(paceline.FeatureType.STATE, (3,))}
        action = {"action": paceline.Feature(paceline.FeatureType.ACTION, (2,))}
        torch.manual_seed(0)
        policy = SluggishConfig(input_features=features, output_features=action).build()
        config = settings(tmp_path / name, steps=8)
        config.optimizer.lr = 2**-6
        return paceline.train(config, policy=policy, dataset=Items())

    plain = train("plain")
    with trials_of(Taped("graphs"), steps_left=10_000):
        tried = train("tried")
    assert verdict(tried)["variant"] == "graphs"
    assert_identical(tried, plain)


def run_each_impatiently(jobs):
    with join_world("cpu", timeout_s=20):
        for job in jobs:
            run(*job)


@pytest.mark.slow
@pytest.mark.parametrize("layout", [(), (FSDP,)], ids=["DDP", "FSDP"])
def test_a_fault_on_one_rank_is_the_verdict_of_all(vectors, tmp_path, layout):
    """The hang outlasts the run's own timeout."""
    faults = {"crash": "crashed", "hang": "timed out"} if not layout else {1.01: "disagrees"}
    tried = [Faulty(str(fault), fault=fault, rank="1") for fault in faults]
    tried += [Faulty("sound", rank="none")] if layout else [Taped("graphs")]
    policy = f"--policy.type={SluggishConfig.type}"

    def job(name, *contexts):
        arguments = [f"--dataset.root={vectors}", f"--output_dir={tmp_path / name}", policy, "--steps=6"]
        return [*arguments, "--log_freq=1", "--policy.device=cpu", *layout], *contexts

    jobs = [job("plain"), job("tried", partial(trials_of, *tried, limit_s=soon, steps_left=10_000))]
    run_on_ranks(partial(run_each_impatiently, jobs), 2)
    reason = verdict(tmp_path / "tried")["reason"]
    assert all(f"{fault}: {said}" in reason for fault, said in faults.items())
    assert "sound: disagrees" not in reason and reason.startswith(("none", "sound") if layout else "graphs")
    assert series(tmp_path / "tried") == pytest.approx(series(tmp_path / "plain"), rel=1e-5)


@pytest.mark.slow
def test_inductor_is_tried_for_real(vectors, tmp_path):
    compiled = replace(VARIANTS[-1], saving=1e9)
    with trials_of(compiled):
        run(flags(vectors, tmp_path / "run", "--policy.dropout=0.1"))
    (file,) = (tmp_path / "cache/paceline/speedups").iterdir()
    result = json.loads(file.read_text())[compiled.name]
    assert result["status"] == "ok" and 0 < result["difference"] < 1e-3
    assert verdict(tmp_path / "run")["variant"] == "plain"  # six steps repay no compilation


@pytest.mark.slow
def test_a_trial_neither_fills_nor_reads_the_cache_of_frozen_outputs(tmp_path):
    from tests.data.synthetic import make_dataset
    from tests.policies.vla.runs import counting_tower, tower_runs, write_base
    from tests.policies.vla.tiny import CAMERAS, TASKS, features, write_vlm

    data = make_dataset(tmp_path / "data", cameras=tuple(CAMERAS), size=(40, 40), tasks=TASKS)
    sizes = features(dict.fromkeys(CAMERAS, (3, 40, 40)))
    base = write_base(tmp_path / "base", "smolvla", write_vlm(tmp_path / "vlm"), **sizes)
    arguments = [
        f"--dataset.root={data}",
        f"--policy.path={base}",
        "--steps=3",
        "--batch_size=2",
        "--log_freq=1",
    ]
    arguments += ["--policy.device=cpu", f"--dataset.cache_dir={tmp_path / 'frames'}"]

    def untouched(_train_step):
        assert (
            verdicts.load(next((tmp_path / "cache/paceline/speedups").iterdir()).stem)["graphs"].status
            == "ok"
        )
        (entry,) = (tmp_path / "frames").glob("*.features")
        assert not any(entry.read_bytes())
        raise KeyboardInterrupt

    with trials_of(Taped("graphs")), around_steps(untouched), pytest.raises(KeyboardInterrupt):
        run([*arguments, f"--output_dir={tmp_path / 'run'}"])

    # The memory of a step with the tower must be tried, even if the first batches have been cached.
    run([*arguments, f"--output_dir={tmp_path / 'short'}"])
    with counting_tower(tmp_path):
        rehearse(Trial(parse_train(arguments), UserInputs(), tmp_path / "trial"))
    assert tower_runs(tmp_path) > 0


@pytest.mark.slow
def test_a_trial_shares_the_runs_stream(tmp_path):
    with serve_hub(tmp_path / "home") as hub:
        hub.publish("me/small", write_uneven(tmp_path / "data", 24), repo_type="dataset")

        def streamed(name):
            arguments = [
                f"--output_dir={tmp_path / name}",
                f"--policy.type={SluggishConfig.type}",
                "--steps=6",
            ]
            stream = ["--dataset.repo_id=me/small", "--dataset.streaming=true"]
            return run([*arguments, *stream, "--log_freq=1", "--policy.device=cpu"])

        plain = streamed("plain")
        with trials_of(Taped("graphs"), steps_left=10_000):
            tried = streamed("tried")
    assert verdict(tried)["variant"] == "graphs"
    assert_identical(tried, plain)
