"""Every flag takes effect: the real command runs with it and without, and the difference is seen.

The tables are in effects/. What is seen is never a flag's own echo in a saved config.
"""

import ast
import contextlib
import json
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from safetensors.torch import save_file

from paceline.config.evaluation import EnvConfig, EvalRunConfig
from paceline.config.fields.schema import settings
from paceline.config.registry import POLICY_TYPES, config_class
from paceline.config.train import TrainConfig
from paceline.demo.record import record_demonstrations
from paceline.policies.resnet.config import torchvision_name
from paceline.policies.resnet.model import FrozenBatchNorm, ResNet
from paceline.policies.smolvla.model import vlm_name
from tests.cli.effects import policies, scoring, training
from tests.cli.effects.lab import CHANGES, Lab, actions, loss, new
from tests.data.quality.robots import waiting, write_score
from tests.data.synthetic import make_dataset, make_episodes, write_dataset
from tests.mock_hub import serve_hub
from tests.policies.tiny import TINY
from tests.policies.vla.tiny import CAMERAS, TASKS, tiny_config, write_vlm
from tests.training.support import around_steps, flags, narrow_resnet, run_all

EFFECTS = {"train": [*training.EFFECTS, *scoring.IN_TRAINING], "eval": scoring.IN_EVAL, **policies.EFFECTS}


def trackio(names, test):
    return {f"trackio.{name}": f"tracking/test_trackio.py::test_{test}" for name in names.split()}


ON_RANKS = "cli/test_every_flag.py::test_the_flags_of_several_ranks_take_effect"
# These take several ranks, a GPU or a signal to show, or another test already sees them.
ELSEWHERE = {
    "train": {
        "nproc": "launch/test_processes.py::test_failed_ranks_are_restarted",
        "max_restarts": "launch/test_processes.py::test_failed_ranks_are_restarted",
        "parallelism.timeout_s": "launch/test_processes.py::test_a_frozen_rank_is_named",
        "parallelism.dp_shard": ON_RANKS,
        "parallelism.dp_replicate": ON_RANKS,
        "accelerator.fsdp.reshard_after_forward": ON_RANKS,
        "accelerator.fsdp.cpu_offload": ON_RANKS,
        "accelerator.ddp.find_unused_parameters": ON_RANKS,
        "accelerator.ddp.gradient_as_bucket_view": ON_RANKS,
        "accelerator.cuda_graphs": "device/test_cuda_graphs.py::test_a_graphed_run_scores_and_resumes_as_an_eager_one",
        "accelerator.resident_gb": "device/test_cuda_graphs.py::test_resident_frames_leave_a_run_as_it_is",
        "cudnn_deterministic": "gpu/test_kernel_flags.py::test_the_flags_choose_the_kernels",
        "tf32": "gpu/test_kernel_flags.py::test_the_flags_choose_the_kernels",
        "profiler.nvtx": "training/test_loop.py::test_nvtx_ranges_name_the_phases",
        **trackio("enable project", "a_run_goes_on_in_one_trackio_run_when_moved_and_its_copy_gets_another"),
        **trackio("run_name resume disable_artifact", "videos_checkpoints_and_the_named_run"),
        **trackio("space_id push_to_hub private", "it_is_given_a_space_only_when_asked"),
        **trackio("capture_console", "the_console_is_kept_unless_declined"),
        "trust_remote_code": "api/test_policies.py::test_a_checkpoint_imports_its_class_only_when_trusted",
    },
    "eval": {"nproc": "eval/test_command.py::test_two_ranks_score_as_one_does_and_film_the_same_episodes"},
}


def write_datasets():
    vectors = {"cameras": (), "env_state": True}
    cameras = {"cameras": tuple(CAMERAS), "size": (40, 40), "tasks": TASKS}
    make_dataset(Path("vectors"), **vectors)
    make_dataset(Path("short"), lengths=(10,), **vectors)
    first, *others = make_episodes(**vectors)
    write_dataset(Path("scored"), [waiting(first, before=8), *others], fps=10)
    for seed, name in enumerate(("judge", "other")):
        write_score(Path("scored"), name, seed=seed, episodes=[0, 2])
    make_dataset(Path("keypoints"), state_dim=2, action_dim=2, env_dim=16, **vectors)
    make_dataset(Path("cameras"), **cameras)
    make_dataset(Path("oblong"), **cameras | {"size": (24, 40)})
    for name, change in {
        "other": {"seed": 1},
        "longer_arm": {"action_dim": 4},
        "faster": {"fps": 20},
    }.items():
        make_dataset(Path(name), lengths=(8,), **cameras | change)
    info = shutil.copytree("other", Path("renamed")) / "meta/info.json"
    info.write_text(info.read_text().replace("joint_0", "elbow"))
    for file in shutil.copytree("other", Path("late")).glob("data/*/*.parquet"):
        rows = pq.read_table(file)
        times = rows["timestamp"].to_numpy() + np.float32([0, 0.01] * 4)
        pq.write_table(rows.drop_columns("timestamp").append_column("timestamp", [times]), file)
    record_demonstrations(Path("demo"), EnvConfig("demo"), range(3))
    policy = {"type": "act", "device": "cpu", **TINY["act"]}
    Path("run.yaml").write_text(json.dumps({"policy": policy, "dataset": {"root": "vectors"}}))


def write_backbones():
    for folder, width in (("vlm", 32), ("wide_vlm", 48)):
        model = tiny_config("smolvla", write_vlm(Path(folder).absolute(), width=width)).build()
        named = {vlm_name(name): weight for name, weight in model.state_dict().items() if vlm_name(name)}
        save_file(named, f"{folder}/model.safetensors")
    tokenizer = json.loads((file := Path("wide_vlm/tokenizer.json")).read_text())
    tokenizer["model"]["merges"] = []
    file.write_text(json.dumps(tokenizer))
    Path("resnet").mkdir()
    resnet = ResNet("resnet18", FrozenBatchNorm).state_dict()
    save_file(
        {torchvision_name(name): torch.full_like(w, 0.01) for name, w in resnet.items()},
        "resnet/model.safetensors",
    )


def write_checkpoints(lab):
    lines = {
        "act": policies.ACT_CAMERAS,
        "smolvla": policies.SMOLVLA,
        "pi0": new("pi0", "cameras"),
        "pi05": new("pi05", "cameras"),
        "player": f"{new('act', 'demo')} --steps=3 --optimizer.lr=1e-2 --ema.enable=true",
        "denoiser": new("diffusion", "demo"),
        "pusher": new("act", "keypoints"),
        "scorer": new("act", "vectors"),
    }
    for name, line in lines.items():
        run = lab.run(line)
        assert run.code == 0, run.output
        Path(name).symlink_to(run.folder)


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    root = tmp_path_factory.mktemp("flags")
    with serve_hub(root) as hub, narrow_resnet(), pytest.MonkeyPatch.context() as patch:
        for name in ("CACHE_DIR", "CONFIG_DIR", "DATA_DIR"):
            patch.setenv(f"WANDB_{name}", str(root / "wandb"))
        patch.setenv("WANDB_MODE", "disabled")
        patch.setenv("WANDB_ERROR_REPORTING", "false")
        lab = Lab(root, hub)
        with contextlib.chdir(root):
            torch.manual_seed(0)
            write_datasets()
            write_backbones()
            write_checkpoints(lab)
        hub.publish("me/data", root / "vectors", repo_type="dataset", revisions=("long",))
        hub.publish("me/data", root / "short", repo_type="dataset", revisions=("main", "v3.0"))
        hub.publish("me/cameras", root / "cameras", repo_type="dataset")
        hub.publish("me/resnet", root / "resnet")
        hub.publish("me/act", root / "player/checkpoints/last/pretrained_model")
        yield lab


@pytest.mark.parametrize(
    "effect",
    [
        pytest.param(effect, id=f"{scope} {' '.join(effect.names)}", marks=[pytest.mark.slow] * effect.slow)
        for scope, effects in EFFECTS.items()
        for effect in effects
    ],
)
def test_the_flag_takes_effect(lab, effect):
    without, run = lab.run(effect.base), lab.run(f"{effect.base} {effect.flags}")
    assert 0 in (without.code, run.code), run.output
    seen = effect.see(run)
    if effect.expected is CHANGES:
        assert seen != effect.see(without)
    else:
        assert seen == effect.expected, run.output
        assert effect.see(without) != effect.expected


def test_a_command_repeated_is_seen_to_do_the_same(lab):
    """Or a difference would prove nothing."""
    for line in (policies.ACT_CAMERAS, policies.DIFFUSION_CAMERAS, policies.SMOLVLA):
        first, second = lab.run(line), lab.run(f"{line} --seed=1000")
        assert (loss(first), actions(first)) == (loss(second), actions(second))
    assert scoring.rewards(lab.run(scoring.EVAL)) == scoring.rewards(lab.run(f"{scoring.EVAL} --nproc=1"))


def note_layout(file):
    def look(train_step):
        weight, ddp = train_step.policy.encoder.layers[0].feedforward.up.weight, train_step.model
        seen["mesh"] = list(weight.device_mesh.shape) if hasattr(weight, "device_mesh") else None
        seen["searches"] = getattr(ddp, "find_unused_parameters", None)
        seen["views"] = getattr(ddp, "gradient_as_bucket_view", None)
        if train_step.world.is_main:
            file.write_text(json.dumps(seen))

    def watch(train_step):
        up = train_step.policy.encoder.layers[0].feedforward.up
        train_step.policy.action_head.register_forward_hook(
            lambda *_: seen.update(stays_gathered=not hasattr(up.weight, "device_mesh"))
        )

    seen = {}
    return around_steps(watch, look)


@pytest.mark.slow
def test_the_flags_of_several_ranks_take_effect(lab, tmp_path):
    ddp = {"mesh": None, "searches": True, "views": True, "stays_gathered": True}
    fsdp = {"mesh": [2], "searches": None, "views": None, "stays_gathered": False}
    expected = {
        "--seed=1000": ddp,
        "--accelerator.ddp.find_unused_parameters=false": ddp | {"searches": False},
        "--accelerator.ddp.gradient_as_bucket_view=false": ddp | {"views": False},
        "--parallelism.dp_shard=-1": fsdp,
        "--parallelism.dp_shard=-1 --parallelism.dp_replicate=2": ddp,
        "--accelerator.fsdp.reshard_after_forward=false": fsdp | {"stays_gathered": True},
        "--accelerator.fsdp.cpu_offload=true": fsdp,
    }
    notes = {line: tmp_path / f"{number}.json" for number, line in enumerate(expected)}
    jobs = [
        (
            flags(lab.root / "vectors", file.with_suffix(""), "--steps=1", *line.split()),
            partial(note_layout, file),
        )
        for line, file in notes.items()
    ]
    run_all(2, jobs)
    assert {line: json.loads(file.read_text()) for line, file in notes.items()} == expected


def flags_of(scope):
    """A policy's own flags act through the same config in both commands, and are tried in training."""
    names = "device use_amp push_to_hub repo_id private tags license pretrained_path pretrained_revision"
    of_any_policy = {f"policy.{name}" for name in names.split()}
    if scope in POLICY_TYPES:
        return set(settings(config_class(scope), "policy.")) - of_any_policy
    command = {"train": TrainConfig, "eval": EvalRunConfig}[scope]
    own = {name for name in settings(command) if not name.startswith("policy.")} | {"policy.path"}
    sources = {"policy.type", "config_path", "trust_remote_code"}
    return own | of_any_policy | sources if scope == "train" else own


@pytest.mark.parametrize("scope", ["train", "eval", *POLICY_TYPES])
def test_every_flag_is_in_a_table(scope):
    tried = {name for effect in EFFECTS[scope] for name in effect.names}
    elsewhere = ELSEWHERE.get(scope, {}) | (scoring.IN_SUITES if scope in ("train", "eval") else {})
    assert sorted(flags_of(scope) - tried - elsewhere.keys()) == []
    assert sorted(elsewhere.keys() - flags_of(scope)) == []
    for test in elsewhere.values():
        file, _, name = test.partition("::")
        tree = ast.parse((Path(__file__).parents[1] / file).read_text())
        assert name in [node.name for node in tree.body if isinstance(node, ast.FunctionDef)], test
