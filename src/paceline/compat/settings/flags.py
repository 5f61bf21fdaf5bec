"""LeRobot's flags that are not settings of ours: each is renamed, has nothing to act on, or is refused."""

import logging
import re
from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from paceline.config.dotted import Dotted, flatten
from paceline.config.fields.schema import Setting, settings
from paceline.config.optimizer import OPTIMIZERS, SCHEDULERS
from paceline.config.parallel import ParallelismConfig
from paceline.config.serialization import decode
from paceline.config.text import is_null
from paceline.config.train import TrainConfig
from paceline.envs.registry import find_simulator
from paceline.errors import UserError

logger = logging.getLogger(__name__)

ALIASES = {alias: name for name, setting in settings(TrainConfig).items() for alias in setting.aliases}
ALIASES["pretrained_policy_name_or_path"] = "policy.path"

_STREAMING = """
    prefetch_episodes decode_threads decoded_queue_size native_http_connections native_http_subranges
    sidecar_lock_timeout_s
""".split()  # noqa: SIM905

NO_EFFECT = {
    "persistent_workers": "batches are loaded by threads, which last for the whole run",
    "dataloader_multiprocessing_context": "batches are loaded by threads, not by processes",
    "dataset.return_uint8": "images always stay uint8 until they reach the device",
    "dataset.image_transforms.backend": "images are always augmented on the device",
    "dataset.image_transforms.gpu_compile": "augmentation is not compiled",
    "dataset.image_transforms.gpu_chunk_size": "a batch is augmented at once",
    "dataset.video_decoder_cache_size": "the number of open decoders is fixed",
    **{
        f"dataset.streaming_{name}": "a stream fetches whole files, as far ahead as its budget allows"
        for name in _STREAMING
    },
    "optimizer.fused": "fused kernels are used wherever there are some",
    "policy.optimizer_fused": "fused kernels are used wherever there are some",
    **{
        f"policy.memory_{name}": "it is for a memory, which pi0.5 doesn't have here"
        for name in ("frames", "stride", "temporal_attention_every")
    },
    "scheduler.warmup_steps_heads": "all parameters follow one schedule, as in LeRobot without a preset",
    "accelerator.gradient_accumulation.sync_each_batch": "the layout decides when gradients are exchanged",
    "accelerator.init_process_group.backend": "GPUs use NCCL, and CPUs gloo",
    "dataset.depth_output_unit": "no policy here reads depth maps",
    "env.features": "the simulator's observations are found by running it",
    "env.features_map": "only --rename_map renames the simulator's observations",
    "env.disable_env_checker": "observations are checked against the policy instead",
    "env.max_parallel_tasks": "all tasks' episodes are spread over the ranks and their processes",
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
_NO_WEIGHTING = "RA-BC reads a score of the dataset. Use --sample_weighting.score_name and signal_name."
_FIXED_UNITS = "Each policy names its own units for sharding. Leave the flag out."
_NOT_IN_PI05 = "Paceline's pi0.5 lacks this. Train it with LeRobot."
_BY_NAME = "Use --optimizer.lr_by_name for rates that differ between parameters."
_DATA_PARALLEL = "Only data parallelism is implemented. Use --parallelism.dp_shard to save memory."

UNSUPPORTED = {
    "reward_model*": Unsupported("Paceline trains policies only. Train reward models with LeRobot."),
    "sample_weighting.progress_path": Unsupported(_NO_WEIGHTING),
    "sample_weighting.head_mode": Unsupported(_NO_WEIGHTING, ("sparse",)),
    "use_rabc": Unsupported(_NO_WEIGHTING, ("false",)),
    "rabc_*": Unsupported(_NO_WEIGHTING, ("0.01", "1e-06", "sparse")),
    "online.steps": Unsupported("Paceline trains on recorded data only. Leave the flag out.", ("0",)),
    "optimizer.soft_prompt_*": Unsupported(_BY_NAME),
    "optimizer.optimizer_groups*": Unsupported(_BY_NAME),
    "optimizer.group_grad_clip_norm": Unsupported("Use --optimizer.grad_clip_norm, which clips all at once."),
    "optimizer.seed": Unsupported("Weights train in fp32, so no update is rounded at random. Leave it out."),
    "policy.use_*_memory": Unsupported(_NOT_IN_PI05, ("false",)),
    "policy.rtc_training_max_delay": Unsupported(_NOT_IN_PI05, ("0",)),
    "*.discover_packages_path": Unsupported(
        "Name the code itself: --policy.type=module:Class, or --env.type=gym --env.task=module:ID."
    ),
    "policy.rtc_config.*": Unsupported(
        "Give its settings at once, as in --policy.rtc_config='{execution_horizon: 20}'."
    ),
    "job.target": Unsupported(_NO_JOBS, ("local",)),
    "job.image": Unsupported(
        _NO_JOBS, ("cr.hf.co/lerobot/lerobot-images:latest-gpu", "huggingface/lerobot-gpu:latest")
    ),
    "job.timeout": Unsupported(_NO_JOBS, ("2d",)),
    "job.detach": Unsupported(_NO_JOBS, ("false",)),
    "job.tags": Unsupported(_NO_JOBS, ("[]",)),
    "save_checkpoint_to_hub": Unsupported(
        "Only the final policy is uploaded, by --policy.push_to_hub=true.", ("false",)
    ),
    "dataset.streaming_sampling_strategy": Unsupported(
        "A stream shuffles all the frames of a window. Leave the flag out.", ("remaining",)
    ),
    "dataset.repo_type": Unsupported(
        "Buckets have no commits to keep a run to. Copy the data to disk and pass --dataset.root.",
        ("dataset",),
    ),
    "dataset.subfolder": Unsupported("Download that folder, and pass it as --dataset.root."),
    "dataset.storage_options*": Unsupported("They are for Lance datasets. Use one of Parquet and MP4 files."),
    "env.is_libero_plus": Unsupported("LIBERO-plus is not built in. Score it with lerobot-eval.", ("false",)),
    "env.server*": Unsupported("Simulators run on the machine that scores."),
    "accelerator.init_process_group.init_method": Unsupported(
        "Ranks meet at the launcher's MASTER_ADDR and MASTER_PORT. Set those.", ("env://",)
    ),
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

_OWN_SCHEDULE = "It is one policy's own, and cosine_decay_with_warmup is near it."
_REFUSED_TYPES = {
    "praxis_adamw": "Its random rounding is for bf16 weights; here they train in fp32, where adamw does the same.",
    "molmoact2_adamw": "It clips each group of parameters by itself, and Paceline clips all at once.",
    "xvla-adamw": _BY_NAME,
    "multi_adam": _BY_NAME,
    "lawam_cosine_with_min_lr": _OWN_SCHEDULE,
    "molmoact2_cosine_with_warmup": _OWN_SCHEDULE,
}
_TYPES = {"optimizer.type": OPTIMIZERS, "scheduler.type": SCHEDULERS}
# LeRobot's null leaves these to PyTorch, which multiplies matrices without TF32.
_NULL_MEANS = {"tf32": False, "parallelism.timeout_s": ParallelismConfig.timeout_s}
_ASKS_FOR_TRACKIO = ("trackio.project", "trackio.run_name", "trackio.space_id")


def by_current_name(tree: Mapping[str, Any], known: Collection[str]) -> Dotted:
    tree = dict(tree)
    for section, switch in (("ema", {"enable": True}), ("peft", {"method_type": "LORA"})):
        if str(tree.get(section)).replace(" ", "") == "{}":  # to LeRobot, the section with its defaults
            tree[section] = switch
    return {ALIASES.get(name, name): value for name, value in flatten(tree, {*known, *NO_EFFECT}).items()}


def without_effect(values: Dotted) -> dict[str, str]:
    """`NO_EFFECT`, and the settings of ours that mean nothing to the simulator in `values`."""
    sizes = ("height", "width") if values.get("env.type") in ("pusht", "aloha") else ()
    reason = "LeRobot doesn't pass it to the simulator either"
    return NO_EFFECT | {f"env.observation_{side}": reason for side in sizes}


def is_on(values: Dotted, name: str) -> bool:
    return not is_null(value := values.get(name)) and decode(bool, value, name)


def switches(asked: Dotted) -> Dotted:
    """What LeRobot has no need to be told to turn on, when someone types or writes these settings."""
    named = {name for name, value in asked.items() if not is_null(value)}
    on = {
        "ema.enable": any(name.startswith("ema.") for name in named - {"ema.enable", "ema.use_for_eval"}),
        "trackio.enable": not named.isdisjoint(_ASKS_FOR_TRACKIO) or is_on(asked, "trackio.push_to_hub"),
    }
    return {name: True for name in on if on[name]}


def implied_by(flags: Dotted, known: Collection[str]) -> Dotted:
    """In LeRobot a policy's settings decide precision and compilation. Here they do if typed, not if inherited."""
    implied = switches(flags)
    if flags.get("policy.dtype") == "float32" and not is_on(flags, "policy.use_amp"):
        implied["accelerator.mixed_precision"] = "no"
    declines = not is_null(flags.get("policy.compile_model")) and not is_on(flags, "policy.compile_model")
    if declines and "accelerator.compile.enable" in known:
        implied["accelerator.compile.enable"] = False
    return implied


def settle(values: Dotted, known: Mapping[str, Setting]) -> Dotted:
    """`values` without LeRobot's flags that ask for nothing. One that asks for what we lack is refused."""
    # Before anything else, since that simulator's own flags would only be unknown.
    if not is_null(simulator := values.get("env.type")):
        find_simulator(str(simulator))
    for name, ours in _TYPES.items():
        if reason := _REFUSED_TYPES.get(str(values.get(name))):
            raise UserError(
                f"--{name}={values[name]} is not supported. {reason} Use one of: {', '.join(ours)}."
            )
    kept: Dotted = {}
    idle = without_effect(values)
    for name, value in values.items():
        if name in known and name in idle:
            if not is_null(value):
                logger.info("--%s has no effect: %s.", name, idle[name])
        elif name in known and known[name].negative_is_off and re.fullmatch(r"-\d+", str(value)):
            kept[name] = 0
        elif name in known:
            kept[name] = _NULL_MEANS.get(name, value) if is_null(value) else value
        elif name == "policy.use_peft":
            if is_on(values, name) and "peft.method_type" in known:
                kept.setdefault("peft.method_type", "LORA")
            elif is_on(values, name):
                logger.info("--%s has no effect: a checkpoint's adapter is always loaded.", name)
        elif name == "policy.text_tokenizer_name" and "policy.tokenizer_name" in known:
            kept["policy.tokenizer_name"] = value  # no alias, since bridged policies keep LeRobot's name
        elif name in NO_EFFECT:
            logger.info("--%s has no effect: %s.", name, NO_EFFECT[name])
        elif rules := [rule for pattern, rule in UNSUPPORTED.items() if fnmatchcase(name, pattern)]:
            if not is_null(value) and str(value).lower() not in rules[0].harmless:
                raise UserError(f"--{name}={value} is not supported. {rules[0].remedy}")
        else:
            kept[name] = value
    return kept
