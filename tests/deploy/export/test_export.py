"""An exported file acts as its checkpoint does, on raw observations."""

import json
import runpy
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

import paceline
from paceline.cli.main import main
from paceline.config.evaluation import EnvConfig
from paceline.deploy.export.cpu_layers import TemporalConv
from paceline.envs.demo import IMAGE, Discs
from paceline.envs.interface import EpisodeStart
from paceline.features import ACTION, STATE
from paceline.rng import draw
from tests.data.synthetic import make_dataset
from tests.policies.vla.runs import SGD, write_base
from tests.policies.vla.runs import flags as vla_flags
from tests.policies.vla.tiny import CAMERAS, TASKS, write_vlm
from tests.training.robots import (
    EPISODES,
    JOIN,
    RESIZE,
    TOP,
    WRIST,
    as_flag,
    first_frame,
    in_parts,
    record,
    record_shuffled,
    renamed,
    shuffled,
)
from tests.training.support import ROOT, flags, narrow_resnet, run

EXAMPLE = ROOT / "examples/onnx_agent.py"
OnnxAgent = runpy.run_path(str(EXAMPLE))["OnnxAgent"]
SWAP = {TOP: WRIST, WRIST: TOP}


@pytest.fixture(autouse=True)
def _narrow():
    with narrow_resnet():
        yield


@pytest.fixture(scope="module")
def plain(tmp_path_factory, vectors):
    folder = tmp_path_factory.mktemp("export") / "run"
    run(flags(vectors, folder, "--steps=1"))
    return folder


def export(checkpoint, output, *extra):
    main(["export", str(checkpoint), f"--output={output}", *extra])
    return output


def refusal(capsys, code, *arguments):
    with pytest.raises(SystemExit) as stop:
        export(*arguments)
    assert stop.value.code == code
    return capsys.readouterr().err


class SameNoise:
    """Stands in for the example's generator, with the numbers that `Agent` draws."""

    def __init__(self, agent):
        self.specs, self.step = agent.parts[0].policy.predict_draws(), 0

    def standard_normal(self, shape, _dtype):
        drawn = draw(self.specs, seed=0, step=self.step, first=0, count=1).values()
        return next(values[0].numpy() for values in drawn if list(values.shape[1:]) == shape)


def assert_acts_alike(agent, file, episode):
    exported = OnnxAgent(file)
    exported.random = SameNoise(agent)
    frames = [
        {key: values if key == "task" else values[step] for key, values in episode.items()}
        for step in range(len(EPISODES[0][ACTION]))
    ]
    ours, theirs = [], [agent.act(frame) for frame in frames]
    for exported.random.step, frame in enumerate(frames):
        ours.append(exported.act(frame))
    assert np.ptp(theirs, axis=0).min() > 1e-3
    np.testing.assert_allclose(ours, theirs, atol=1e-4 * EPISODES[0][ACTION].std(), rtol=0)


@pytest.mark.slow
def test_diffusion_with_a_hundred_steps_in_one_loop_takes_raw_frames(tmp_path, capsys):
    data = record(tmp_path / "data", lambda episode: in_parts(renamed(SWAP)(episode)))
    steps = ["--policy.num_train_timesteps=100", "--policy.num_inference_steps=100"]
    settings = [RESIZE, JOIN, as_flag("rename_map", SWAP), "--policy.crop_shape=[20,28]", *steps]
    settings.append("--policy.sampling_temperature=0.5")
    run(flags(data, tmp_path / "run", "--steps=2", *settings, kind="diffusion"))
    file = export(tmp_path / "run", tmp_path / "new folder/policy.onnx")

    assert "ms a chunk" in capsys.readouterr().out
    assert list(file.parent.iterdir()) == [file]
    assert b".py" not in _without_weights(file)
    onnx.checker.check_model(file, full_check=True)
    assert [node.op_type for node in onnx.load(file).graph.node].count("Scan") == 1
    session = onnxruntime.InferenceSession(file)
    assert {each.name: (each.type, each.shape) for each in session.get_inputs()} == {
        "state.arm": ("tensor(float)", [2, 3]),
        "state.grip": ("tensor(float)", [2, 1]),
        TOP: ("tensor(uint8)", [2, 48, 64, 3]),
        WRIST: ("tensor(uint8)", [2, 48, 64, 3]),
        "noise": ("tensor(float)", [8, 4]),
        "step_noise": ("tensor(float)", [99, 8, 4]),
    }
    assert_acts_alike(paceline.load_policy(tmp_path / "run"), file, in_parts(renamed(SWAP)(EPISODES[0])))


def _without_weights(file):
    model = onnx.load(file)
    for weight in model.graph.initializer:
        weight.ClearField("raw_data")
    return model.SerializeToString()


def test_act_with_reordered_joints_relative_actions_and_ensembling(tmp_path):
    """It was trained in bf16, and as the second robot of a mixture."""
    sources = [{"root": str(record(tmp_path / "data"))}, {"root": str(record_shuffled(tmp_path / "other"))}]
    _, *usual = flags(tmp_path / "data", tmp_path / "run", "--steps=1", "--policy.dtype=bfloat16")
    run([*usual, as_flag("dataset.sources", sources), "--policy.use_relative_actions=true"])
    settings = {"temporal_ensemble_coeff": 0.3, "n_action_steps": 1}
    file = export(
        tmp_path / "run",
        tmp_path / "act.onnx",
        "--target=gpu",
        "--source=1",
        *(as_flag(f"policy.{k}", v) for k, v in settings.items()),
    )
    agent = paceline.load_policy(tmp_path / "run", source=1, dtype="float32", **settings)
    assert_acts_alike(agent, file, shuffled(EPISODES[0]))
    notes = onnxruntime.InferenceSession(file).get_modelmeta().custom_metadata_map
    assert json.loads(notes["joints"])[ACTION] == ["roll", "pan", "grip", "lift"]
    with pytest.raises(ValueError, match=f"{STATE} is .* finite"):
        OnnxAgent(file).act(first_frame(shuffled) | {STATE: np.full(4, np.nan)})

    blocked = "import sys; sys.modules.update(torch=None, paceline=None, onnx=None); import runpy; "
    command = f"{blocked}sys.argv.pop(0); runpy.run_path(sys.argv[0], run_name='__main__')"
    printed = subprocess.check_output([sys.executable, "-c", command, EXAMPLE, file], text=True)
    assert len(printed.split()) == 1 + 4


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        ["--policy.noise_scheduler_type=DDIM", "--policy.resize_shape=[72,64]", "--policy.crop_ratio=0.9"],
        ["--policy.prediction_type=sample", "--policy.num_inference_steps=1", "--policy.n_obs_steps=1"],
        [
            "--policy.use_group_norm=false",
            "--policy.use_film_scale_modulation=false",
            "--policy.n_obs_steps=3",
        ],
    ],
)
def test_other_diffusions(tmp_path, settings):
    run(flags(record(tmp_path / "data"), tmp_path / "run", "--steps=2", *settings, kind="diffusion"))
    file = export(tmp_path / "run", tmp_path / "policy.onnx")
    assert_acts_alike(paceline.load_policy(tmp_path / "run"), file, EPISODES[0])


@pytest.mark.slow
def test_smolvla_with_lora_holds_one_instruction(tmp_path, capsys):
    base = write_base(tmp_path / "base", "smolvla", write_vlm(tmp_path / "vlm"), dtype="bfloat16")
    data = make_dataset(tmp_path / "data", lengths=(5, 4), cameras=tuple(CAMERAS), size=(24, 40), tasks=TASKS)
    tuned = run(vla_flags(data, base, tmp_path / "run", "--steps=2", "--peft.r=2", *SGD))
    adapter = tuned / "checkpoints/last/pretrained_adapter"
    assert "--task=" in refusal(capsys, 2, adapter, tmp_path / "policy.onnx")
    file = export(adapter, tmp_path / "policy.onnx", "--task=pick up the cube")
    agent, random = paceline.load_policy(tuned, dtype="float32"), np.random.default_rng(0)
    episode = {
        key: random.integers(256, size=(8, *each.shape[1:], 3), dtype=np.uint8)
        if each.type == "VISUAL"
        else random.normal(size=(8, *each.shape))
        for key, each in agent.features.items()
    }
    assert_acts_alike(agent, file, episode | {"task": "pick up the cube"})
    assert b".py" not in _without_weights(file)


@pytest.mark.slow
def test_the_example_scores_in_the_demo_as_the_checkpoint_does(tmp_path):
    command = [sys.executable, "-m", "paceline"]
    subprocess.run([*command, "demo", f"--output_dir={tmp_path / 'demo'}"], check=True)
    subprocess.run(
        [*command, "export", tmp_path / "demo/run", f"--output={tmp_path / 'demo.onnx'}"], check=True
    )
    rollouts = max((tmp_path / "demo/run").rglob("eval_info.json"))
    agent, simulator, successes = OnnxAgent(tmp_path / "demo.onnx"), Discs(EnvConfig("demo")), []
    for seed in range(10**9, 10**9 + 50):
        agent.reset()
        simulator.reset(EpisodeStart(seed))
        steps = (simulator.step(agent.act(simulator.observe([IMAGE, STATE]))) for _ in range(24))
        successes.append(any(outcome.success for outcome in steps))
    assert 100 * np.mean(successes) == pytest.approx(
        json.loads(rollouts.read_text())["overall"]["pc_success"]
    )
    assert np.mean(successes) >= 0.8


def test_a_file_that_differs_is_not_written(tmp_path, vectors, capsys, monkeypatch):
    run(flags(vectors, tmp_path / "run", "--steps=1", "--policy.down_dims=[8]", kind="diffusion"))
    forward = TemporalConv.forward
    monkeypatch.setattr(
        TemporalConv, "forward", lambda conv, x: forward(conv, x) + torch.linspace(0, 0.01, 8)
    )
    (output := tmp_path / "out/policy.onnx").parent.mkdir()
    output.write_text("an earlier export")
    assert "differs from the checkpoint" in refusal(capsys, 1, tmp_path / "run", output)
    assert [file.read_text() for file in output.parent.iterdir()] == ["an earlier export"]


@pytest.mark.parametrize(
    "output, extra, message",
    [
        ("model.safetensors", [], "--output=FILE.onnx"),
        ("file/policy.onnx", [], "Can't write to"),
        ("policy.onnx", ["--task=go"], "act reads no instruction"),
        ("policy.onnx", ["--policy.device=cuda"], "--policy.device"),
        ("policy.onnx", ["--policy.dtype=bfloat16"], "in float32"),
    ],
)
def test_mistakes_are_named(plain, tmp_path, capsys, output, extra, message):
    (tmp_path / "file").touch()
    assert message in refusal(capsys, 2, plain, tmp_path / output, *extra)
    assert list(tmp_path.iterdir()) == [tmp_path / "file"]


def test_other_policies_are_refused_by_name(tmp_path, capsys):
    base = write_base(tmp_path / "base", "pi05", write_vlm(tmp_path / "vlm"))
    assert "pi05 can't be exported" in refusal(capsys, 2, base, tmp_path / "policy.onnx")
