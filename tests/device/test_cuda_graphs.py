"""Whole runs with --accelerator.cuda_graphs and resident frames. tests/gpu has the steps by themselves."""

import json
from functools import partial
from unittest import mock

import pytest
import torch

from benchmarks.gpu.tape import TapeRecorder, graphs_on
from examples.flow_policy import FlowMLPConfig
from paceline.cli.flags import parse_train
from paceline.distributed.layout import resolve_layout
from paceline.errors import UserError
from paceline.inference.predictor import PolicyPredictor
from paceline.launch.accelerate import LauncherSettings
from tests.data.synthetic import make_dataset
from tests.policies.vla.runs import write_base
from tests.policies.vla.tiny import CAMERAS, write_vlm
from tests.training.support import AUGMENT, assert_identical, flags, metrics, run, series

GRAPHS = "--accelerator.cuda_graphs=true"
taped = partial(graphs_on, torch.device("cpu"))


def test_a_graphed_run_scores_and_resumes_as_an_eager_one(vectors, tmp_path):
    common = ["--steps=12", "--batch_size=2", "--policy.dropout=0.1", "--ema.enable=true"]
    common += [
        "--optimizer.lr=0.0009765625",
        "--dataset.eval_split=0.3",
        "--eval_steps=6",
    ]  # exact in float32
    eager = run(flags(vectors, tmp_path / "eager", *common), taped)
    with mock.patch.object(TapeRecorder, "record", autospec=True, side_effect=TapeRecorder.record) as record:
        run(flags(vectors, tmp_path / "graphed", *common, GRAPHS, "--steps=6"), taped)
        graphed = run(flags(vectors, tmp_path / "graphed", *common, GRAPHS), taped)
    assert record.call_count == 4  # a step and a prediction in each half
    assert_identical(graphed, eager)
    errors = [[row.get("val/action_error") for row in metrics(folder)] for folder in (graphed, eager)]
    assert errors[0] == errors[1]
    assert errors[0][-1] > 0
    assert min(series(graphed, "time/graph_s")) > 0


@pytest.mark.slow
def test_evaluations_one_graph_follows_the_weights_that_adapters_are_merged_into(tmp_path):
    data = make_dataset(tmp_path / "data", cameras=tuple(CAMERAS), size=(24, 40))
    base = write_base(tmp_path / "base", "smolvla", write_vlm(tmp_path / "vlm"))
    common = [f"--policy.path={base}", "--policy.device=cpu", f"--dataset.root={data}", "--peft.r=2"]
    common += ["--validation.at_start=false"]
    common += ["--steps=4", "--eval_steps=1", "--batch_size=2", "--max_eval_samples=4", "--num_workers=0"]
    common += ["--dataset.eval_split=0.3", "--optimizer.lr=0.125", "--scheduler.type=constant", AUGMENT]
    eager = run([*common, f"--output_dir={tmp_path / 'eager'}"], taped)
    with mock.patch.object(TapeRecorder, "record", autospec=True, side_effect=TapeRecorder.record) as record:
        graphed = run([*common, f"--output_dir={tmp_path / 'graphed'}", GRAPHS], taped)
    assert record.call_count == 1  # the steps are still warming up
    errors = series(eager, "val/action_error")
    assert len(set(errors)) == 4
    assert series(graphed, "val/action_error") == pytest.approx(errors, rel=1e-5)


def test_resident_frames_leave_a_run_as_it_is(two_cameras, tmp_path, capsys):
    common = ["--steps=10", "--batch_size=2", "--prefetch_factor=1", AUGMENT]
    resident = run(flags(two_cameras, tmp_path / "resident", *common, "--accelerator.resident_gb=1"))
    assert "".join(capsys.readouterr()).count("now stays on cpu") == 2
    assert_identical(resident, run(flags(two_cameras, tmp_path / "host", *common)))


JPEG = "--dataset.image_transforms.tfs=" + json.dumps({"blocky": {"type": "JPEGCompression"}})


@pytest.mark.parametrize(
    ("extra", "contexts", "cause"),
    [
        ([], [], "needs a GPU, but the device is cpu"),
        (["--accelerator.fsdp.cpu_offload=true"], [taped], "doesn't go with sharding or CPU offload"),
        ([AUGMENT, JPEG], [taped], "can't record the image transform blocky"),
    ],
)
def test_graphs_are_refused_where_they_cannot_work(two_cameras, tmp_path, extra, contexts, cause):
    with pytest.raises(UserError, match=f"--accelerator.cuda_graphs {cause}.*cuda_graphs=false"):
        run(flags(two_cameras, tmp_path, GRAPHS, *extra), *contexts)
    assert metrics(tmp_path) == []


def test_graphs_are_refused_for_a_policy_that_declares_no_static_step():
    config = parse_train(flags("x", "y", GRAPHS))
    config.policy = FlowMLPConfig()
    with pytest.raises(UserError, match="static_step=True"):
        resolve_layout(config, LauncherSettings(), 1)
    with pytest.raises(UserError, match="static_step=True"):
        PolicyPredictor(mock.Mock(config=config.policy), None, torch.device("cpu"), graphs=True)


@pytest.mark.parametrize(
    ("mode", "runs_as"), [("reduce-overhead", "default"), ("max-autotune", "max-autotune-no-cudagraphs")]
)
@pytest.mark.parametrize("graphs", [False, True])
def test_a_compile_mode_with_graphs_of_its_own_runs_without_them(mode, runs_as, graphs, caplog):
    compiled = ["--accelerator.compile.enable=true", f"--accelerator.compile.mode={mode}"]
    layout = resolve_layout(
        parse_train(flags("x", "y", *compiled, *[GRAPHS] * graphs)), LauncherSettings(), 1
    )
    assert (layout.compile.mode, layout.graphs) == (runs_as, graphs)
    assert (GRAPHS in caplog.text) == (not graphs)
