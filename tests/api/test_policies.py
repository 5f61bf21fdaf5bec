"""A user's `Policy`, from its flags to the robot, and the code that a checkpoint may import."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch

import paceline
from examples.flow_policy import FlowMLP, FlowMLPConfig
from paceline import UserError
from paceline.cli.flags import parse_eval, parse_train
from paceline.cli.main import main
from paceline.data.lerobot.dataset import open_dataset
from tests.api.support import FLOW, ROOT, Net, Pairs, settings
from tests.data.synthetic import make_dataset, write_dataset
from tests.training.support import assert_identical, distance, loss_gap, metrics, series, torchrun, weights

STATE = "observation.state"


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return make_dataset(tmp_path_factory.mktemp("api") / "data", cameras=())


def flow(data, folder, **changes):
    policy = FlowMLPConfig(width=32, chunk_size=4, n_action_steps=2)
    return settings(folder, **{"policy": policy, "dataset": paceline.DatasetConfig(root=str(data))} | changes)


@pytest.fixture(scope="module")
def trained(data):
    return paceline.train(flow(data, data.with_name("run")))


def test_the_example_learns_and_its_agent_acts_in_the_robots_units(tmp_path):
    states = np.random.default_rng(0).uniform(-1, 1, 40)
    episodes = [
        {
            STATE: np.full((4, 1), s, np.float32),
            "action": np.full((4, 1), 500 + 100 * s, np.float32),
            "task": "hold",
        }
        for s in states
    ]
    config = flow(write_dataset(tmp_path / "data", episodes, fps=10), tmp_path / "run", steps=400, log_freq=0)
    config.global_batch_size, config.optimizer = 64, paceline.OptimizerConfig(lr=1e-2)
    config.scheduler.type = "cosine_annealing_with_warmup"
    agent = paceline.load_policy(paceline.train(config), device=torch.device("cpu"), flow_steps=20)
    assert agent.config.flow_steps == 20
    for state in (-0.7, 0.0, 0.7):
        agent.reset()
        assert agent.act({STATE: [state]}) == pytest.approx([500 + 100 * state], abs=15)


def test_the_example_trains_alike_in_any_split_and_resumes(data, trained, tmp_path):
    assert loss_gap(paceline.train(flow(data, tmp_path / "split", batch_size=2)), trained) < 1e-5
    for steps in (3, 6):
        paceline.train(flow(data, tmp_path / "resumed", steps=steps))
    assert_identical(tmp_path / "resumed", trained)


def test_a_built_policy_may_be_passed_and_a_checkpoint_fine_tuned(data, trained, tmp_path):
    model = FlowMLP(paceline.load_config(trained))
    paceline.train(flow(data, tmp_path / "given", policy=paceline.PolicyConfig()), policy=model)
    paceline.train(flow(data, tmp_path / "built", policy=paceline.load_config(trained)))
    assert_identical(tmp_path / "given", tmp_path / "built")
    assert distance(model.state_dict(), weights(tmp_path / "built")) == 0
    assert series(tmp_path / "built")[0] < series(trained)[0]


def test_items_in_lerobots_terms_train_as_the_dataset_does(data, tmp_path):
    policy = FlowMLPConfig(
        width=32,
        chunk_size=4,
        n_action_steps=2,
        normalization_mapping=dict.fromkeys(("STATE", "ACTION"), "MIN_MAX"),
    )
    samples = open_dataset(paceline.DatasetConfig(root=str(data))).samples(
        paceline.Windows({STATE: None, "action": (0, 1, 2, 3)})
    )
    batch = samples.gather(np.arange(len(samples)))
    items = [{key: value[row] for key, value in batch.items()} for row in range(len(samples))]
    paceline.train(flow(data, tmp_path / "folder", policy=policy))
    config = settings(tmp_path / "items", policy=policy, batch_size=4)
    paceline.train(config, dataset=items, held_out=items[:5])
    assert loss_gap(tmp_path / "items", tmp_path / "folder") < 1e-5
    assert metrics(tmp_path / "items")[-1]["val/action_error"] > 0
    with pytest.raises(UserError, match=r"action has the shape \(4, 3\), and the policy reads \(16, 3\)"):
        paceline.train(settings(tmp_path / "x", policy=FlowMLPConfig()), dataset=items)


def test_evaluate_scores_a_plain_module(tmp_path):
    from paceline.envs.registry import open_simulator

    env = paceline.EnvConfig(type="demo", episode_length=3)
    features = open_simulator(env).spec.features
    (joints,), (actions,) = features[STATE].shape, features["action"].shape

    class Linear(torch.nn.Linear):
        def predict(self, batch):
            return super().forward(batch[STATE])

        def forward(self, batch):
            return (self.predict(batch) - batch["action"]).abs().mean()

    root = make_dataset(tmp_path / "data", cameras=(), state_dim=joints, action_dim=actions)
    config = settings(tmp_path / "run", dataset=paceline.DatasetConfig(root=str(root)), env=env)
    config.eval.n_episodes, config.eval.n_videos = 2, 0
    run = paceline.train(config, policy=Linear(joints, actions))
    scoring = paceline.EvalRunConfig(
        paceline.load_config(run), env, config.eval, output_dir=str(tmp_path / "eval"), seed=10**9
    )
    info = paceline.evaluate(scoring, policy=Linear(joints, actions))
    assert info["overall"]["avg_sum_reward"] == metrics(run)[-1]["eval/avg_sum_reward"]


def test_a_subclass_is_another_policy_unless_it_only_changes_defaults():
    @dataclass
    class Short(paceline.ACTConfig):
        n_action_steps: int = 5

    @dataclass
    class Wider(paceline.ACTConfig):
        extra: int = 5

    assert (Short.type, Short.builtin) == ("act", True)
    assert Wider.type.endswith(".Wider") and not Wider.builtin
    assert FlowMLPConfig.type == FLOW


def test_mistakes_in_writing_a_policy_are_named(trained, monkeypatch):
    with pytest.raises(UserError, match="has no features yet"):
        FlowMLP(FlowMLPConfig())
    monkeypatch.setattr(FlowMLP, "predict", lambda self, batch, draws: draws["noise"][:, 0])
    with pytest.raises(UserError, match=r"predict returns the shape \(1, 3\). Return \(batch, T, 3\)"):
        paceline.load_policy(trained).act({STATE: np.zeros(4)})


def test_settings_that_no_checkpoint_could_hold_are_refused(data, tmp_path):
    @dataclass
    class WithCode(FlowMLPConfig):
        activation: object = torch.relu

    with pytest.raises(UserError, match="couldn't hold this WithCode"):
        paceline.train(flow(data, tmp_path, policy=WithCode()))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("no_such.module:Config", "can't be imported"),
        ("examples.flow_policy:FlowMLP", "Name the policy's config class"),
        ("__main__:Lost", "was defined in the script"),
    ],
)
def test_a_wrong_class_is_refused(name, message):
    with pytest.raises(UserError, match=message):
        parse_train([f"--policy.type={name}"])


def test_without_lerobot_its_policies_say_how_to_install_it():
    # In a process of its own: this one remembers each of LeRobot's policies that a test has named.
    code = (
        "import runpy, sys; sys.modules['lerobot'] = None; runpy.run_module('paceline', run_name='__main__')"
    )
    command = [sys.executable, "-c", code, "train", "--policy.type=vqbet"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode != 0
    assert "pip install 'paceline[lerobot]'" in result.stderr
    assert "Traceback" not in result.stderr


@pytest.fixture
def download(trained, tmp_path, monkeypatch):
    """A copy of a checkpoint whose class is in a module that nothing has imported, with that module's name."""
    module = re.sub(r"\W", "_", tmp_path.name)
    shutil.copy(ROOT / "examples/flow_policy.py", tmp_path / f"{module}.py")
    monkeypatch.syspath_prepend(tmp_path)
    folder = Path(shutil.copytree(trained / "checkpoints/last/pretrained_model", tmp_path / "download"))
    for file in folder.glob("*.json"):
        file.write_text(file.read_text().replace("examples.flow_policy", module))
    return folder, module


ROUTES = {
    "path": lambda folder, *more: parse_train([f"--policy.path={folder}", *more]).policy,
    "eval": lambda folder, *more: parse_eval([f"--policy.path={folder}", "--env.type=demo", *more]).policy,
    "folder": lambda folder, *more: parse_train([f"--config_path={folder}", *more]).policy,
    "file": lambda folder, *more: parse_train([f"--config_path={folder}/train_config.json", *more]).policy,
    "python": lambda folder, *more: paceline.load_policy(folder, trust_remote_code=bool(more)).config,
}


@pytest.mark.parametrize("route", ROUTES)
def test_a_checkpoint_imports_its_class_only_when_trusted(download, route):
    folder, module = download
    saved = json.loads((folder / "paceline_config.json").read_text())
    (folder / "paceline_config.json").write_text(json.dumps(saved | {"trust_remote_code": True}))
    with pytest.raises(UserError, match="--trust_remote_code=true"):
        ROUTES[route](folder)
    assert module not in sys.modules
    assert type(ROUTES[route](folder, "--trust_remote_code")).__module__ == module


def test_naming_the_class_oneself_is_trust(download, tmp_path):
    folder, module = download
    (tmp_path / "mine.yaml").write_text(f"policy:\n  type: {module}:FlowMLPConfig\n  width: 7\n")
    assert parse_train([f"--config_path={tmp_path}/mine.yaml"]).policy.width == 7
    assert ROUTES["eval"](folder, f"--policy.type={module}:FlowMLPConfig").width == 32


def test_an_entry_point_gives_a_short_name_and_needs_no_trust(download, tmp_path):
    folder, module = download
    (info := tmp_path / "plugin-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: plugin\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(f"[paceline.policies]\nflow_mlp = {module}:FlowMLPConfig\n")
    assert ROUTES["path"](folder).width == 32
    assert (
        parse_train(["--policy.type=flow_mlp", "--policy.width=9"]).policy.type == f"{module}:FlowMLPConfig"
    )


def test_a_downloaded_simulator_is_imported_only_when_trusted(trained, tmp_path):
    folder = shutil.copytree(trained / "checkpoints/last/pretrained_model", tmp_path / "download")
    saved = json.loads((folder / "paceline_config.json").read_text())
    (folder / "paceline_config.json").write_text(
        json.dumps(saved | {"env": {"type": "gym", "task": "some_module:A-v0"}})
    )
    for parse, flag in ((parse_eval, f"--policy.path={folder}"), (parse_train, f"--config_path={folder}")):
        with pytest.raises(UserError, match="names the simulator some_module:A-v0"):
            parse([flag])
        assert parse([flag, "--trust_remote_code=true"]).env.task == "some_module:A-v0"
        assert parse([flag, "--env.task=some_module:A-v0"]).env.type == "gym"


def _run(command, folder):
    done = subprocess.run(
        command,
        cwd=folder,
        capture_output=True,
        text=True,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_deployment_example_sends_the_agents_actions(trained):
    command = [
        sys.executable,
        "examples/deploy.py",
        trained,
        "--seconds=0.3",
        "--trust_remote_code",
    ]
    sent = [[float(word) for word in line.split()[1:]] for line in _run(command, ROOT).splitlines()]
    agent = paceline.load_policy(trained)
    np.testing.assert_allclose(sent, [agent.act({STATE: np.zeros(4)}) for _ in range(3)], atol=1e-3)


def test_the_manuals_code_runs_as_a_script_without_a_guard(tmp_path):
    page = (ROOT / "docs/own-policy.md").read_text()
    make_dataset(tmp_path / "my_dataset")
    (tmp_path / "script.py").write_text("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)))
    output = _run([sys.executable, "script.py"], tmp_path)
    assert "DDP on 2 ranks" in output and output.count("After 100 steps the held-out loss is 0.0") == 1
    assert output.count("The trained model's loss is 0.0") == output.count("The first action is [") == 1


def test_the_manuals_command_trains_the_example(tmp_path, monkeypatch):
    (command,) = re.findall(
        r"```bash\npaceline train (.*?)```", (ROOT / "docs/own-policy.md").read_text(), re.DOTALL
    )
    make_dataset(tmp_path / "my_dataset")
    monkeypatch.chdir(tmp_path)
    run = paceline.train(parse_train(shlex.split(command)))
    assert weights(run)["head.weight"].shape == (16 * 3, 128)


SCRIPT = """
from __future__ import annotations
import sys
from dataclasses import dataclass
from typing import Literal
import paceline
from examples.flow_policy import FlowMLP, FlowMLPConfig

@dataclass
class Mine(FlowMLPConfig):
    flavour: Literal["plain", "salted"] = "plain"

    def build(self):
        return FlowMLP(self)

for steps in (2, 4):
    data = paceline.DatasetConfig(root=sys.argv[1], eval_split=0.3)
    config = paceline.TrainConfig(Mine(width=8), data, steps=steps, nproc=int(sys.argv[2]), output_dir="run")
    run = paceline.train(config)
print("acts", paceline.load_policy(run).act({"observation.state": [0, 0, 0, 0]}).shape)
"""


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["nproc", "torchrun"])
def test_a_script_with_its_own_config_class_trains_resumes_and_acts(data, tmp_path, launcher):
    (tmp_path / "script.py").write_text(SCRIPT)
    start = torchrun("--standalone", "--nproc_per_node=2") if launcher == "torchrun" else [sys.executable]
    output = _run([*start, "script.py", data, "2" if launcher == "nproc" else "1"], tmp_path)
    assert "Resuming from step 2" in output and "acts (3,)" in output and "DDP on 2 ranks" in output


def test_a_modules_run_has_a_report(tmp_path):
    run = paceline.train(settings(tmp_path / "run"), policy=Net(), dataset=Pairs(), held_out=Pairs())
    main(["report", str(run)])
    assert "dashed: held-out episodes" in (run / "report.html").read_text()
