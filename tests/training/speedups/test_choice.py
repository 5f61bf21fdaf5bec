"""What auto decides from its trials' results, and what it remembers. The results are scripted here."""

import contextlib
import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest

import paceline
from benchmarks.gpu.tape import TapeRecorder
from paceline.cli.flags import parse_train
from paceline.compat.pretrained import Pretrained
from paceline.config.parallel import AUTO
from paceline.errors import UserError
from paceline.training.speedups import choice, variants, verdicts
from paceline.training.speedups.trial import Result
from paceline.training.speedups.variants import GRAPHS as GRAPHS_SWITCH
from tests.training.speedups.support import Taped, trials_of
from tests.training.support import around_steps, flags, run, series

GRAPHS, BOTH, COMPILED = (variant.name for variant in variants.VARIANTS)
TAPED = Taped(GRAPHS, frozenset({GRAPHS_SWITCH}), 2, 0.5)


def ok(step_ms, warm_up_s=0.0):
    return Result("ok", trial_s=15.0, step_s=step_ms / 1e3, warm_up_s=float(warm_up_s))


class _Begun(Exception):
    pass


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache/paceline/speedups"


@pytest.fixture
def start(vectors, tmp_path, capsys):
    """Gives the banner's row and the trials that were held. A run that isn't `whole` ends before its first step."""

    def start(results, *extra, whole=False, fewest_steps=choice.FEWEST_STEPS, gpu="one"):
        tried, layouts = [], []

        def scripted(_world, trial, *_):
            tried.append(trial.variant.name)
            result = ({"plain": ok(22)} | results)[trial.variant.name]
            return result, object() if result.status == "ok" else None

        def before(train_step):
            layouts.append(train_step.layout)
            if not whole:
                raise _Begun

        with (
            trials_of(TAPED, *variants.VARIANTS[1:], fewest_steps=fewest_steps),
            mock.patch.object(choice, "run_trial", scripted),
            mock.patch.object(verdicts, "describe_device", lambda _: gpu),
            mock.patch("paceline.distributed.parallelize._compiled", lambda forward, _: forward),
            mock.patch("paceline.device.cuda_graphs.CudaRecorder", TapeRecorder),
            around_steps(before),
            contextlib.suppress(_Begun),
        ):
            run(flags(vectors, tmp_path / "run", "--steps=100000", *extra))
        (row,) = (line[11:] for line in capsys.readouterr().out.splitlines() if line.startswith("speed-ups"))
        chosen = row.partition(",")[0]
        assert (layouts[0].graphs, layouts[0].compile.enable is True) == (
            chosen in (GRAPHS, BOTH),
            chosen in (BOTH, COMPILED) or "--accelerator.compile.enable=true" in extra,
        )
        return row, tried

    return start


@pytest.mark.parametrize(
    ("results", "steps", "chosen"),
    [
        ({GRAPHS: ok(13), BOTH: ok(10, 60)}, 100_000, BOTH),
        # Compiling could save 23 s, and so isn't tried.
        ({GRAPHS: ok(0.9)}, 100_000, GRAPHS),
        ({GRAPHS: ok(13)}, 10_000, GRAPHS),
        ({GRAPHS: ok(13), BOTH: ok(10, 400)}, 100_000, GRAPHS),
        ({GRAPHS: ok(13), BOTH: Result("out of memory"), COMPILED: ok(11)}, 100_000, COMPILED),
        ({GRAPHS: ok(21.6), BOTH: ok(21.5), COMPILED: ok(23)}, 100_000, "none"),
        ({GRAPHS: Result("crashed"), COMPILED: ok(18, 60)}, 100_000, COMPILED),
        ({GRAPHS: Result("disagrees", step_s=0.001), COMPILED: Result("timed out")}, 100_000, "none"),
    ],
)
def test_the_fastest_that_agrees_and_repays_is_kept(start, results, steps, chosen):
    row, tried = start(results, f"--steps={steps}")
    assert tried == ["plain", *results]
    assert row.replace(";", ",").partition(",")[0] == chosen
    assert all(f"{name}: {result}" in row for name, result in results.items() if result.status != "ok")


def test_a_short_run_holds_no_trial_but_uses_a_cached_verdict(start):
    assert start({}, "--steps=4999") == ("none: 4,999 steps wouldn't repay a trial", [])
    start({GRAPHS: ok(1, 2)})
    row, tried = start({}, "--steps=500")
    assert row.startswith(f"{GRAPHS}, 1 ms a step against 22") and row.endswith("cached") and not tried
    assert start({}, "--steps=50")[0] == f"none; {GRAPHS}: wouldn't repay its warm-up; cached"


def test_the_cache_is_by_gpu_versions_and_shapes(start):
    results = {GRAPHS: ok(1)}
    start(results)
    assert not start(results, "--seed=1", "--policy.optimizer_lr=0.1")[1]
    assert start(results, gpu="another")[1]
    for change in ("--batch_size=4", "--policy.chunk_size=5", "--accelerator.mixed_precision=bf16"):
        assert start(results, change)[1]
    with mock.patch("torch.__version__", "9.0"):
        assert start(results)[1]
    with mock.patch("shutil.which", side_effect=lambda name: name == "clang"):
        assert start(results)[1]


def test_weights_are_downloaded_before_any_deadline_runs(vectors, tmp_path):
    base = run(flags(vectors, tmp_path / "base", "--steps=1")) / "checkpoints/last/pretrained_model"
    arguments = [f"--policy.path={base}", f"--dataset.root={vectors}", f"--output_dir={tmp_path / 'run'}"]
    with (
        trials_of(TAPED),
        mock.patch.object(Pretrained, "fetch_tensors") as fetch,
        mock.patch.object(choice, "run_trial", side_effect=_Begun),
        pytest.raises(_Begun),
    ):
        run(arguments)
    assert fetch.called


class Doubling(paceline.Callback):
    """From step 7 on, by when a graph has been recorded."""

    def on_step(self, run):
        if run.step == 6:
            run.policy.register_forward_hook(lambda _, __, sums: {name: 2 * sums[name] for name in sums})


def test_a_callback_that_changes_the_policy_isnt_skipped_by_autos_graph(vectors, tmp_path, capsys):
    def train(name):
        config = parse_train(flags(vectors, tmp_path / name, "--steps=8", "--optimizer.lr=0.0009765625"))
        return paceline.train(config, callbacks=[Doubling()])

    def scripted(_world, trial, *_):
        return ok(1 if trial.variant.switches else 1e5), object()

    plain = train("plain")
    with trials_of(TAPED), mock.patch.object(choice, "run_trial", scripted):
        graphed = train("graphed")
    assert series(graphed) == pytest.approx(series(plain), rel=1e-5)
    assert capsys.readouterr().err.count("steps no longer use CUDA graphs") == 1


def test_what_may_pass_is_tried_again(start, cache):
    assert start({"plain": Result("crashed")}) == ("none, since the plain path's own trial failed", ["plain"])
    results = {GRAPHS: Result("out of memory"), COMPILED: Result("crashed")}
    assert start(results)[1] == ["plain", GRAPHS, COMPILED]
    assert start(results)[1] == ["plain", GRAPHS]
    os.utime(*cache.iterdir(), (0, 0))
    assert start(results)[1] == ["plain", GRAPHS, COMPILED]


@pytest.mark.parametrize(
    "content", [b"", b"\xff{", b"[]", b"null", b'{"plain": {"status": "ok"}}', b'{"plain": 1}']
)
def test_a_damaged_cache_is_replaced(start, cache, content):
    start({GRAPHS: ok(1)})
    (file,) = cache.iterdir()
    file.write_bytes(content)
    assert start({GRAPHS: ok(1)})[1] == ["plain", GRAPHS]
    assert not start({})[1]


def test_a_cache_that_cant_be_written_is_done_without(start, cache):
    cache.parent.mkdir(parents=True)
    cache.touch()  # permissions wouldn't stop root
    assert start({GRAPHS: ok(1)})[0].startswith(GRAPHS)


def test_a_reader_sees_one_whole_verdict_of_many_writers(cache):
    def write_and_read(number):
        verdicts.store("key", dict.fromkeys(["plain", GRAPHS, BOTH], ok(number)))
        return len(set(verdicts.load("key").values()))

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(write_and_read, range(1, 60))) == {1}
    assert os.listdir(cache) == ["key.json"]  # noqa: PTH208


def test_a_resume_keeps_the_verdict_until_hardware_or_layout_change(start, cache, tmp_path):
    def resume(steps, *extra, **options):
        shutil.rmtree(cache, ignore_errors=True)
        results = {"plain": ok(1e5), GRAPHS: ok(1)}
        return start(results, f"--steps={steps}", *extra, whole=True, **{"fewest_steps": 1} | options)

    assert resume(1, fewest_steps=2) == ("none: 1 step wouldn't repay a trial", [])
    assert resume(2)[1] == ["plain", GRAPHS]
    row, tried = resume(3)
    assert row.startswith(GRAPHS) and row.endswith("kept from the checkpoint") and not tried
    assert resume(4, gpu="another")[1]
    assert resume(5, "--batch_size=4", "--gradient_accumulation_steps=2", gpu="another")[1]
    # Whoever starts a run from its files gets a trial of their own, and LeRobot gets its booleans.
    saved = tmp_path / "run/checkpoints/last/pretrained_model"
    for file in (tmp_path / "run/config.json", saved / "paceline_config.json"):
        assert parse_train([f"--config_path={file}"]).accelerator.cuda_graphs is AUTO
    assert not [
        name for name in ("config", "train_config") if '"auto"' in (saved / f"{name}.json").read_text()
    ]


def test_a_run_from_before_auto_goes_on_as_it_was(tmp_path, capsys, monkeypatch):
    fixtures = Path(__file__).parents[2] / "fixtures"
    shutil.copytree(fixtures / "format_2/run", tmp_path / "run", symlinks=True)
    arguments = [
        f"--config_path={tmp_path / 'run'}",
        "--resume=true",
        f"--dataset.root={fixtures / 'format_1/data'}",
    ]
    assert parse_train(arguments).accelerator.cuda_graphs is False
    with trials_of(TAPED), mock.patch.object(choice, "run_trial") as run_trial:
        run([*arguments, "--accelerator.cuda_graphs=auto", "--steps=4"])
    assert not run_trial.called and "to a run that began without it" in capsys.readouterr().out


def test_no_timing_decides_on_a_cpu_or_in_the_deterministic_mode(start, vectors, tmp_path, capsys):
    start({GRAPHS: ok(1)})
    assert start({}, "--cudnn_deterministic=true") == (
        "auto adds none in the deterministic mode, so that runs repeat",
        [],
    )
    with mock.patch.object(choice, "_decide") as decide:
        run(flags(vectors, tmp_path / "cpu", "--steps=1"))
    assert not decide.called and "so that runs repeat" in capsys.readouterr().out


@pytest.mark.parametrize("flag", ["--accelerator.compile.enable=false", "--accelerator.compile.enable=true"])
def test_an_explicit_flag_gets_no_trial(start, flag):
    assert start({GRAPHS: ok(20)}, flag)[1] == ["plain", GRAPHS]


def test_only_a_typed_compile_model_switches_auto_off(vectors, tmp_path):
    run(flags(vectors, tmp_path / "base", "--steps=1", kind="diffusion"))
    saved = tmp_path / "base/checkpoints/last/pretrained_model"
    assert json.loads((saved / "config.json").read_text())["compile_model"] is False
    arguments = [f"--policy.path={saved}", f"--dataset.root={vectors}"]
    assert parse_train(arguments).accelerator.compile.enable is AUTO
    assert parse_train([*arguments, "--policy.compile_model=false"]).accelerator.compile.enable is False


def test_auto_can_be_typed_and_assigned():
    names = ("cuda_graphs", "compile.enable", "resident_gb")
    typed = parse_train(flags("x", "y", *(f"--accelerator.{name}=auto" for name in names))).accelerator
    assert typed == paceline.TrainConfig().accelerator
    typed.cuda_graphs = "auto"
    assert typed.cuda_graphs is AUTO
    with pytest.raises(UserError, match="cuda_graphs takes"):
        typed.cuda_graphs = "maybe"
    with pytest.raises(UserError, match="Give true or false or auto"):
        parse_train(flags("x", "y", "--accelerator.cuda_graphs=maybe"))
