"""LeRobot's flags that are not settings of ours: each is renamed, has nothing to act on, or is refused."""

import logging
from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from paceline.config.dotted import Dotted, flatten
from paceline.config.evaluation import SIMULATORS
from paceline.config.text import is_null
from paceline.errors import UserError

logger = logging.getLogger(__name__)

ALIASES = {
    "eval_freq": "env_eval_freq",
    "gradient_accumulation_steps": "accelerator.gradient_accumulation.steps",
    "policy.gradient_accumulation_steps": "accelerator.gradient_accumulation.steps",
    "out_dir": "output_dir",
    "pretrained_policy_name_or_path": "policy.path",
    "revision": "policy.pretrained_revision",
    "accelerator.compile.enabled": "accelerator.compile.enable",
    "env.instruction": "env.prompt",
    "offline.steps": "steps",
    "device": "policy.device",
    "use_amp": "policy.use_amp",
}

NO_EFFECT = {
    "persistent_workers": "batches are loaded by threads, which last for the whole run",
    "dataloader_multiprocessing_context": "batches are loaded by threads, not by processes",
    "dataset.return_uint8": "images always stay uint8 until they reach the device",
    "dataset.image_transforms.backend": "images are always augmented on the device",
    "dataset.image_transforms.gpu_compile": "augmentation is not compiled",
    "dataset.image_transforms.gpu_chunk_size": "a batch is augmented at once",
    "dataset.video_decoder_cache_size": "the number of open decoders is fixed",
    "optimizer.fused": "fused kernels are used wherever there are some",
    "accelerator.gradient_accumulation.sync_each_batch": "the layout decides when gradients are exchanged",
    "accelerator.init_process_group.backend": "GPUs use NCCL, and CPUs gloo",
    "dataset.depth_output_unit": "depth maps are not converted",
    "env.features": "the simulator's observations are found by running it",
    "env.features_map": "only --rename_map renames the simulator's observations",
    "env.observation_height": "LeRobot doesn't pass it to the simulator either",
    "env.observation_width": "LeRobot doesn't pass it to the simulator either",
    "env.disable_env_checker": "observations are checked against the policy instead",
    "env.max_parallel_tasks": "these simulators have one task each",
    "accelerator.ddp.static_graph": "DDP finds the graph at each step",
    "accelerator.ddp.bucket_cap_mb": "the size of DDP's buckets is not a setting",
    "accelerator.ddp.broadcast_buffers": "BatchNorm's statistics are averaged, and other buffers follow rank 0's",
    "accelerator.compile.regional": "each block is always compiled by itself",
    "accelerator.compile.fallback_random": "noise is drawn outside the compiled blocks",
    "checkpoint_format": "weights and training state are always saved whole, as safetensors",
    "checkpoint_path": "a run resumes from its newest checkpoint",
}
"""Flag -> why no value of it changes the result."""


class Unsupported(NamedTuple):
    remedy: str
    harmless: tuple[str, ...] = ()
    """The values, besides null, that ask for nothing. In lower case."""


_NO_JOBS = (
    "Paceline doesn't submit to Hugging Face Jobs. Run it on the machine itself, or see `paceline slurm`."
)
_NO_RECORDING = "Rollouts are not recorded as datasets. Use lerobot-eval on the same checkpoint for that."
_NO_WEIGHTING = "Samples are not weighted by reward. --dataset.sources weights whole datasets."
_FIXED_UNITS = "Each policy names its own units for sharding. Leave the flag out."
_FIXED_SCALER = "fp16's loss scale follows PyTorch's defaults. Leave the flag out."
_BY_NAME = "Use --optimizer.lr_by_name for rates that differ between parameters."
_DATA_PARALLEL = "Only data parallelism is implemented. Use --parallelism.dp_shard to save memory."

UNSUPPORTED = {
    "reward_model*": Unsupported("Paceline trains policies only. Train reward models with LeRobot."),
    "sample_weighting*": Unsupported(_NO_WEIGHTING),
    "use_rabc": Unsupported(_NO_WEIGHTING, ("false",)),
    "rabc_*": Unsupported(_NO_WEIGHTING, ("0.01", "1e-06", "sparse")),
    "online.steps": Unsupported("Paceline trains on recorded data only. Leave the flag out.", ("0",)),
    "optimizer.soft_prompt_*": Unsupported(_BY_NAME),
    "optimizer.optimizer_groups*": Unsupported(_BY_NAME),
    "policy.use_peft": Unsupported(
        "An adapter can't be loaded. Start from merged weights; any --peft flag trains a new adapter.",
        ("false",),
    ),
    "policy.rtc_config.*": Unsupported(
        "Real-time chunking is for a robot's control loop. Set it when you deploy."
    ),
    "job.target": Unsupported(_NO_JOBS, ("local",)),
    "job.image": Unsupported(_NO_JOBS, ("huggingface/lerobot-gpu:latest",)),
    "job.timeout": Unsupported(_NO_JOBS, ("2d",)),
    "job.detach": Unsupported(_NO_JOBS, ("false",)),
    "job.tags": Unsupported(_NO_JOBS, ("[]",)),
    "save_checkpoint_to_hub": Unsupported(
        "Only the final policy is uploaded, by --policy.push_to_hub=true.", ("false",)
    ),
    "dataset.streaming": Unsupported(
        "Datasets are read from disk. --dataset.episodes downloads only the episodes listed.", ("false",)
    ),
    "dataset.repo_type": Unsupported(
        "Buckets can only be streamed. Copy the data to disk and pass --dataset.root.", ("dataset",)
    ),
    "dataset.subfolder": Unsupported("Download that folder, and pass it as --dataset.root."),
    "tf32": Unsupported("TF32 is always on, where the GPU has it.", ("true",)),
    "trackio.*": Unsupported("Use --wandb.enable=true or --tensorboard.enable=true.", ("false",)),
    "env.server*": Unsupported("Simulators run on the machine that scores."),
    "eval.max_episode_steps": Unsupported("Use --env.episode_length."),
    "accelerator.grad_scaler.init_scale": Unsupported(_FIXED_SCALER, ("65536.0", "65536")),
    "accelerator.grad_scaler.growth_factor": Unsupported(_FIXED_SCALER, ("2.0", "2")),
    "accelerator.grad_scaler.backoff_factor": Unsupported(_FIXED_SCALER, ("0.5",)),
    "accelerator.grad_scaler.growth_interval": Unsupported(_FIXED_SCALER, ("2000",)),
    "accelerator.fsdp.mixed_precision_policy.*": Unsupported("Use --accelerator.mixed_precision.", ("true",)),
    "dataset.local_files_only": Unsupported("Set HF_HUB_OFFLINE=1 instead.", ("false",)),
    "eval.recording": Unsupported(_NO_RECORDING, ("false",)),
    "eval.recording_repo_id": Unsupported(_NO_RECORDING),
    "eval.recording_private": Unsupported(_NO_RECORDING, ("false",)),
    "env.render_mode": Unsupported(
        "Simulators run without a window. Watch the videos instead.", ("rgb_array",)
    ),
    "accelerator.fsdp.wrap_modules": Unsupported(_FIXED_UNITS),
    "accelerator.fsdp.min_num_params": Unsupported(_FIXED_UNITS),
    "accelerator.fsdp.ignored_modules": Unsupported(_FIXED_UNITS),
    "parallelism.context_parallel.*": Unsupported(_DATA_PARALLEL, ("1",)),
    "parallelism.cfg_parallel": Unsupported(_DATA_PARALLEL, ("1",)),
}
"""By pattern of flag names. A setting of ours with the same name takes precedence."""

_OFF_WHEN_NEGATIVE = ("env_eval_freq", "save_freq", "log_freq", "eval_steps")


def by_current_name(tree: Mapping[str, Any], known: Collection[str]) -> Dotted:
    return {ALIASES.get(name, name): value for name, value in flatten(tree, {*known, *NO_EFFECT}).items()}


def implied_by(flags: Dotted) -> Dotted:
    """In LeRobot a policy's dtype decides the precision. Here that holds if it is typed, not if it is inherited."""
    asks_for_fp32 = flags.get("policy.dtype") == "float32" and "policy.use_amp" not in flags
    return {"accelerator.mixed_precision": "no"} if asks_for_fp32 else {}


def settle(values: Dotted, known: Collection[str]) -> Dotted:
    """`values` without LeRobot's flags that ask for nothing. One that asks for what we lack is refused."""
    # Before anything else, since that simulator's own flags would only be unknown.
    if not is_null(simulator := values.get("env.type")) and simulator not in SIMULATORS:
        raise UserError(
            f"--env.type={simulator} is not supported. Use one of {', '.join(SIMULATORS)} "
            "(gym runs any Gymnasium id), or train without one: --env=null."
        )
    kept: Dotted = {}
    for name, value in values.items():
        if name in _OFF_WHEN_NEGATIVE and str(value).startswith("-") and str(value)[1:].isdecimal():
            kept[name] = 0
        elif name in known:
            kept[name] = value
        elif name in NO_EFFECT:
            logger.info("--%s has no effect: %s.", name, NO_EFFECT[name])
        elif rule := next(
            (rule for pattern, rule in UNSUPPORTED.items() if fnmatchcase(name, pattern)), None
        ):
            _refuse_unless_harmless(name, value, rule)
        else:
            kept[name] = value
    return kept


def _refuse_unless_harmless(name: str, value: Any, rule: Unsupported) -> None:
    if not is_null(value) and str(value).lower() not in rule.harmless:
        raise UserError(f"--{name}={value} is not supported. {rule.remedy}")
