"""The layout that flags and launchers' variables ask for. test_layouts.py trains with each."""

import json

import pytest

from paceline.cli.flags import parse_train
from paceline.distributed.layout import resolve_layout
from paceline.errors import UserError
from paceline.launch.accelerate import launcher_settings

FSDP = {
    "ACCELERATE_USE_FSDP": "true",
    "FSDP_SHARDING_STRATEGY": "FULL_SHARD",
    "FSDP_RESHARD_AFTER_FORWARD": "true",
}
DEEPSPEED = {"ACCELERATE_USE_DEEPSPEED": "true"}


def config(text=""):
    return parse_train(["--policy.type=act", "--dataset.root=x", *text.split()])


def layout(text="", env=None):
    return str(resolve_layout(config(text), launcher_settings(4, env or {}), ranks=8))


@pytest.mark.parametrize(
    ("text", "env", "expected"),
    [
        ("--parallelism.dp_shard=1 --parallelism.dp_replicate=1", {}, "DDP on 8 ranks"),
        ("--parallelism.dp_shard=-1", {}, "FSDP on 8 ranks"),
        ("--parallelism.dp_shard=-1 --parallelism.dp_replicate=2", {}, "HSDP, 2 replicas × 4 shards"),
        ("--accelerator.fsdp.cpu_offload=true", {}, "FSDP on 8 ranks, CPU offload"),
        ("--accelerator.fsdp.reshard_after_forward=false", {}, "FSDP on 8 ranks, no resharding"),
        ("", FSDP, "FSDP on 8 ranks"),
        ("--parallelism.dp_shard=1", FSDP, "DDP on 8 ranks"),
        ("--parallelism.dp_replicate=8", FSDP, "DDP on 8 ranks"),
        ("", FSDP | {"FSDP_RESHARD_AFTER_FORWARD": "false"}, "FSDP on 8 ranks, no resharding"),
        ("", FSDP | {"FSDP_SHARDING_STRATEGY": "2"}, "FSDP on 8 ranks, no resharding"),
        ("", FSDP | {"FSDP_SHARDING_STRATEGY": "NO_SHARD"}, "DDP on 8 ranks"),
        ("", FSDP | {"FSDP_RESHARD_AFTER_FORWARD": "hybrid_shard"}, "HSDP, 2 replicas × 4 shards"),
        ("", FSDP | {"FSDP_ACTIVATION_CHECKPOINTING": "true"}, "FSDP on 8 ranks, activation checkpointing"),
        ("", DEEPSPEED | {"ACCELERATE_DEEPSPEED_ZERO_STAGE": "0"}, "DDP on 8 ranks"),
        ("", DEEPSPEED | {"ACCELERATE_DEEPSPEED_ZERO_STAGE": "1"}, "FSDP on 8 ranks, no resharding"),
        ("", DEEPSPEED | {"ACCELERATE_DEEPSPEED_ZERO_STAGE": "2"}, "FSDP on 8 ranks, no resharding"),
        ("", DEEPSPEED | {"ACCELERATE_DEEPSPEED_ZERO_STAGE": "3"}, "FSDP on 8 ranks"),
        ("", {"ACCELERATE_DYNAMO_BACKEND": "NO"}, "DDP on 8 ranks"),
        ("", {"ACCELERATE_DYNAMO_BACKEND": "EAGER"}, "DDP on 8 ranks, compiled by eager"),
        ("--accelerator.compile.enable=false", {"ACCELERATE_DYNAMO_BACKEND": "EAGER"}, "DDP on 8 ranks"),
    ],
)
def test_layout(text, env, expected):
    assert layout(text, env) == expected


@pytest.mark.parametrize(
    ("text", "env", "message"),
    [
        ("--parallelism.dp_shard=3", {}, "doesn't fit 8 ranks"),
        ("--parallelism.dp_shard=16", {}, "doesn't fit 8 ranks"),
        ("--accelerator.compile.mode=max-autotune", {}, "needs --accelerator.compile.enable"),
        ("", {"ACCELERATE_MIXED_PRECISION": "fp8"}, "mixed_precision: fp8"),
        ("", {"ACCELERATE_USE_MEGATRON_LM": "true"}, "Megatron"),
        ("", DEEPSPEED | {"ACCELERATE_DEEPSPEED_OFFLOAD_PARAM_DEVICE": "nvme"}, "NVMe"),
        ("", {"ACCELERATE_USE_PARALLELISM_CONFIG": "true", "PARALLELISM_CONFIG_TP_SIZE": "2"}, "tp_size: 2"),
    ],
)
def test_refused_layout(text, env, message):
    with pytest.raises(UserError, match=message):
        layout(text, env)


def test_compilation_never_asks_for_cuda_graphs():
    parsed = parse_train(["--policy.type=diffusion", "--dataset.root=x", "--policy.compile_model=true"])
    assert resolve_layout(parsed, launcher_settings(1, {}), 1).compile.mode == "default"


def test_deepspeeds_own_file(tmp_path):
    env = DEEPSPEED | {"ACCELERATE_DEEPSPEED_CONFIG_FILE": str(tmp_path / "zero.json")}
    content = {
        "zero_optimization": {"stage": 3, "offload_optimizer": {"device": "cpu"}},
        "bf16": {"enabled": True},
        "gradient_accumulation_steps": 4,
        "gradient_clipping": 0.5,
        "train_batch_size": "auto",
    }
    (tmp_path / "zero.json").write_text(json.dumps(content))
    settings = launcher_settings(1, env)
    assert (settings.precision, settings.accumulation, settings.grad_clip_norm) == ("bf16", 4, 0.5)
    assert layout("", env) == "FSDP on 8 ranks, CPU offload"
    (tmp_path / "zero.json").write_text(json.dumps(content | {"optimizer": {}}))
    with pytest.raises(UserError, match=r"--optimizer\.\*"):
        launcher_settings(1, env)
