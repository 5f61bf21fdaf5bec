"""What the flags of `paceline train` do, whatever the policy."""

from pytest import approx
from safetensors.torch import load_file

from paceline.features import ENV_STATE, STATE
from tests.cli.effects.lab import (
    code,
    distance,
    files,
    logged,
    loss,
    on,
    rates,
    said,
    saved,
    shape,
    shrinkage,
    slowly,
    statistic,
    stride,
    table,
    trains,
)
from tests.cli.effects.policies import ACT, ACT_CAMERAS, DIFFUSION, compiled, cosine, near, recomputes
from tests.tracking.test_trackers import offline_records
from tests.training.support import weights

FOUR = f"{ACT} --steps=4"
TUNE = f"train --policy.path=act {on('cameras')}"
samples = logged("samples")


def frames(count):
    """An epoch of `count` samples, seen in the first batch of 8."""
    return logged("epochs"), approx([8 / count])


def loading(setting):
    return lambda run: run.calls["prefetch"][0][setting]


SCALER = "--accelerator.grad_scaler."
scales = logged("loss_scale")
RUN = [
    *table(
        ACT,
        ("--seed=1", loss),
        ("--steps=3", logged("step"), [1, 2, 3]),
        ("--batch_size=5", samples, [5]),
        ("--global_batch_size=6", samples, [6]),
        ("--accelerator.gradient_accumulation.steps=3", samples, [24]),
        ("--dry_run=true", files("*"), 0),
        ("--output_dir={out}/inner", files("inner/checkpoints/last"), 1),
        ("--resume=true", said("has no checkpoint"), True),
        ("--save_checkpoint=false", saved, []),
        ("--policy.device=cuda:99", code, 2),
        ("--policy.use_amp=true", loss),
        ("--accelerator.mixed_precision=bf16", loss),
        ("--accelerator.activation_checkpointing.mode=full", recomputes, True),
        ("--accelerator.compile.enable=true", compiled("backend"), "inductor"),
        ("--tensorboard.enable=true", files("tensorboard/*"), 1),
        (
            "--profiler.peak_tflops=2",
            lambda run: [r["tflops"] / r["mfu"] for r in run.rows if "mfu" in r],
            approx([2]),
        ),
    ),
    *table(f"{ACT} --steps=null --epochs=0.2", ("--epochs=0.6", samples, [8, 16, 24])),
    *table(
        f"{ACT} --output_dir=null", ("--job_name=cubes", lambda run: "_cubes/checkpoints" in run.output, True)
    ),
    *table(f"{ACT} && {ACT} --steps=2 --optimizer.lr=0.1", ("--allow_changes=true", code, 0)),
    *table(
        FOUR,
        ("--log_freq=3", logged("step"), [3, 4]),
        ("--save_freq=3", saved, [3, 4]),
        ("--save_epochs=0.4", saved, [2, 4]),
        ("--save_minutes=1e-6", lambda run: len(saved(run)) > 1, True),
    ),
    *table(ACT, ("--num_workers=3", loading("workers"), 3)),
    *table(f"{ACT} --num_workers=3", ("--prefetch_factor=2", loading("depth"), 6)),
    *table(
        f"{ACT} --steps=2 --accelerator.mixed_precision=fp16 {SCALER}init_scale=4 {SCALER}growth_interval=2",
        (f"{SCALER}init_scale=2", scales, [2, 4]),
        (f"{SCALER}growth_interval=1", scales, [8, 16]),
        (f"{SCALER}growth_factor=4", scales, [4, 16]),
    ),
    *table(
        f"{ACT} --accelerator.mixed_precision=fp16 {SCALER}init_scale=1e9",
        (f"{SCALER}backoff_factor=0.25", scales, [2.5e8]),
    ),
    *table(f"{FOUR} --save_freq=1", ("--keep_last=2", saved, [3, 4])),
    *table(
        f"{FOUR} --optimizer.type=sgd --optimizer.lr=1e30",
        ("--max_skipped_steps=2", said("non-finite in 2 steps in a row"), True),
    ),
    *table(
        f"{ACT} --accelerator.compile.enable=true",
        ("--accelerator.compile.backend=eager", compiled("backend"), "eager"),
        ("--accelerator.compile.mode=default", compiled("mode"), "default"),
        ("--accelerator.compile.fullgraph=true", compiled("fullgraph"), True),
        ("--accelerator.compile.dynamic=true", compiled("dynamic"), True),
    ),
]


def traced(run):
    events = run.json("traces/rank0.json")["traceEvents"]
    return sorted({int(event["name"][13:]) for event in events if event["name"].startswith("ProfilerStep#")})


TRACE = f"{FOUR} --profiler.wait=0 --profiler.warmup=1 --profiler.active=1"
PROFILER = [
    *table(TRACE, ("--profiler.enable=true", files("traces/rank0.json"), 1)),
    *table(
        f"{TRACE} --profiler.enable=true",
        ("--profiler.wait=1", traced, [2]),
        ("--profiler.warmup=2", traced, [2]),
        ("--profiler.active=2", traced, [1, 2]),
    ),
]


def gradients(run):
    """The update, in gradients times the rate."""
    return distance(run) / run.rows[0]["grad_norm"] / run.rows[0]["lr"]


# Each batch is all the data and the steps are small, so both have the same gradient.
SGD = f"{ACT} --policy.use_vae=false --batch_size=36 --steps=2 --optimizer.type=sgd --optimizer.lr=1e-4"
SGD += " --optimizer.weight_decay=0 --optimizer.grad_clip_norm=0 --optimizer.freeze=[encoder,decoder]"
DECAY = f"{FOUR} --scheduler.type=cosine_decay_with_warmup --scheduler.num_warmup_steps=0"
DECAY += " --scheduler.num_decay_steps=4 --scheduler.decay_lr=0"
VQBET = f"{FOUR} --scheduler.type=vqbet --scheduler.num_warmup_steps=0 --scheduler.num_vqvae_training_steps=0"


def of_peak(*shares):
    return rates, approx([1e-5 * share for share in shares], abs=1e-12)


OPTIMIZATION = [
    *table(
        ACT,
        ("--use_policy_training_preset=false", stride(), near(1e-3)),
        ("--optimizer.lr=1e-2", stride(), near(1e-2)),
        ("--optimizer.weight_decay=1e4", shrinkage, near(0.1)),
        ("--optimizer.lr_by_name='{action_head: 0.01}'", stride("action_head"), near(1e-2)),
        ("--optimizer.freeze=[decoder]", trains("model.decoder."), False),
    ),
    *table(f"{ACT} --steps=2", ("--optimizer.betas=[0.1,0.2]", distance)),
    *table(
        f"{ACT} --steps=2 --optimizer.betas=[0.9,0.95]",
        ("--optimizer.moment_dtype=bfloat16", lambda run: run.update().tolist()),
    ),
    *table(
        f"{ACT} --optimizer.lr=1 --optimizer.weight_decay=0 --optimizer.grad_clip_norm=0",
        ("--optimizer.type=sgd", gradients, near(1)),
        ("--optimizer.eps=1e4", gradients, near(1e-4)),
    ),
    *table(
        SGD,
        ("--optimizer.grad_clip_norm=0.5", distance, near(2 * 0.5 * 1e-4)),
        ("--optimizer.momentum=0.5", gradients, near(1 + 1.5)),
    ),
    *table(
        f"{SGD} --optimizer.momentum=0.5",
        ("--optimizer.dampening=0.8", gradients, near(1 + 0.7)),
        ("--optimizer.nesterov=true", gradients, near(1.5 + 1.75)),
    ),
    *table(
        f"{DIFFUSION} --steps=2 --optimizer.type=muon", ("--optimizer.include_convolutions=true", distance)
    ),
    *table(ACT, ("--extra_losses='{examples.extra_losses:smoothness: 9}'", loss)),
    *table(
        FOUR,
        ("--scheduler.type=diffuser", *of_peak(*(cosine(1, 0, done / 4) for done in range(4)))),
        ("--scheduler.num_warmup_steps=2", *of_peak(0, 0.5, 1, 1)),
    ),
    *table(f"{FOUR} --scheduler.type=diffuser", ("--scheduler.name=linear", *of_peak(1, 0.75, 0.5, 0.25))),
    *table(
        DECAY,
        ("--scheduler.num_decay_steps=2", *of_peak(1, 0.5, 0, 0)),
        ("--scheduler.decay_lr=5e-6", *of_peak(*(cosine(1, 0.5, done / 4) for done in range(4)))),
        ("--scheduler.peak_lr=2e-5", *of_peak(*(cosine(2, 0, done / 4) for done in range(4)))),
    ),
    *table(
        VQBET,
        ("--scheduler.num_vqvae_training_steps=2", *of_peak(1, 1, 1, cosine(1, 0, 1 / 4))),
        ("--scheduler.num_cycles=1", *of_peak(1, 0.5, 0, 0.5)),
    ),
    *table(
        f"{ACT} --steps=6 --scheduler.type=warmup_stable_decay --scheduler.num_warmup_steps=3 "
        "--scheduler.num_decay_steps=3",
        ("--scheduler.warmup_type=cosine", *of_peak(0, 0.25, 0.75, 1, 0.75, 0.25)),
        ("--scheduler.decay_type=linear", *of_peak(0, 1 / 3, 2 / 3, 1, 2 / 3, 1 / 3)),
        ("--scheduler.num_stable_steps=1", *of_peak(0, 1 / 3, 2 / 3, 1, 1, 0.75)),
        ("--scheduler.min_lr_ratio=0.4", *of_peak(0.4, 0.6, 0.8, 1, 0.85, 0.55)),
    ),
    *table(
        f"{FOUR} --scheduler.type=frozen_warmup_constant --scheduler.num_warmup_steps=1 --scheduler.freeze_steps=0",
        ("--scheduler.freeze_steps=1", *of_peak(0, 0, 1, 1)),
        ("--scheduler.decay_steps=4", *of_peak(0, 0.75, 0.5, 0.25)),
        ("--scheduler.cooldown_steps=2", *of_peak(0, 1, 1, 0.5)),
    ),
]


def decay(run):
    """The share of the average before the last step that the last one kept."""
    before, after, live = (
        run.update(of=weights(run.folder, step, part))
        for step, part in (("000002", AVERAGE), ("000003", AVERAGE), ("000003", "pretrained_model"))
    )
    return float((after - live).norm() / (before - live).norm())


AVERAGE = "pretrained_model_ema"
THREE = f"{ACT} --steps=3 --save_freq=2 --optimizer.lr=1e-2"
EMA = [
    *table(THREE, ("--ema.enable=true", files(f"checkpoints/last/{AVERAGE}"), 1)),
    *table(
        f"{THREE} --ema.enable=true",
        ("--ema.type=constant", decay, approx(0.999, abs=1e-4)),
        # Weights that grow as t over a run of length 1 have the deviation 18 ** -0.5.
        (f"--ema.sigma_rel={18**-0.5}", decay, near((2 / 3) ** 2)),
        ("--ema.decay=0.9", decay, near(0.9)),
        ("--ema.update_after_step=1", decay, near(1 - 2**-0.75)),
        ("--ema.inv_gamma=2", decay, near(1 - 2**-0.75)),
        ("--ema.power=2", decay, near(1 - 3**-2)),
        ("--ema.min_decay=0.8", decay, near(0.8)),
        ("--ema.max_decay=0.2", decay, near(0.2)),
    ),
    *table(
        f"{THREE} --ema.enable=true --dataset.eval_split=0.3",
        ("--ema.use_for_eval=false", logged("val/loss")),
    ),
]


def cached(run):
    return any(run.folder.parent.glob("out.frames/*"))


AUGMENTED = f"{ACT_CAMERAS} --dataset.image_transforms.enable=true"
FROM_HUB = f"{ACT} --dataset.root=null --dataset.repo_id=me/data"
CAMERAS_FROM_HUB = f"{ACT_CAMERAS} --dataset.root=null --dataset.repo_id=me/cameras"
STATE_IN = shape("encoder_robot_state_input_proj.weight")
JOINED = f"--dataset.concat_features='{{{ENV_STATE}: [{ENV_STATE}, {STATE}]}}'"
DATA = [
    *table(
        ACT,
        ("--dataset.root=short", *frames(10)),
        ("--dataset.episodes=[0,2]", *frames(12 + 15)),
        ("--dataset.exclude_episodes=[0]", *frames(9 + 15)),
        ("--dataset.episode_weights='{0: 0}'", *frames(9 + 15)),
        ("--dataset.frame_weights=[[2,5,15,0]]", *frames(12 + 9 + 5)),
        ("--dataset.state_noise=0.5", loss),
        ("--dataset.eval_split=0.3", *frames(12 + 9)),
        ("--dataset.eval_episodes=[1]", *frames(12 + 15)),
        ("--dataset.drop_features=[observation.state]", STATE_IN, None),
        (JOINED, shape("env_state_input_proj.weight"), (16, 5 + 4)),
        (f"--rename_map='{{{STATE}: {ENV_STATE}, {ENV_STATE}: {STATE}}}'", STATE_IN, (16, 5)),
        ("--dataset.root=null --dataset.sources='[{root: vectors}, {root: short}]'", *frames(36 + 10)),
        ("--dataset.root=null --dataset.repo_id=me/data", *frames(10)),
    ),
    *table(f"{ACT} --dataset.root=scored", ("--dataset.trim_idle=true", *frames(36 - 1))),
    *table(f"{ACT} --dataset.root=scored", ("--sample_weighting.type=uniform", loss)),
    *table(
        f"{ACT} --dataset.root=scored --sample_weighting.score_name=judge --sample_weighting.signal_name=progress",
        ("--sample_weighting.score_name=other", loss),
        ("--sample_weighting.signal_name=steady", loss),
        ("--sample_weighting.kappa=5", loss),
        ("--sample_weighting.epsilon=9", loss),
        ("--sample_weighting.extra_params='{fallback_weight: 0}'", loss),
    ),
    *table(FROM_HUB, ("--dataset.revision=long", *frames(36))),
    *table(CAMERAS_FROM_HUB, ("--dataset.streaming=true", said("streamed through"), True)),
    *table(
        f"{CAMERAS_FROM_HUB} --dataset.streaming=true",
        ("--dataset.streaming_episode_pool_size=1", loss),
        ("--dataset.streaming_byte_budget_gb=1e-6", code, 2),
    ),
    *table(
        ACT_CAMERAS,
        ("--dataset.image_size=[24,24]", loss),
        ("--dataset.use_imagenet_stats=false", statistic("observation.images.top.mean")),
        ("--dataset.image_transforms.enable=true", loss),
        ("--dataset.cache_dir={out}.frames", cached, True),
        ("--dataset.video_backend=torchcodec", said("not with torchcodec"), True),
    ),
    *table(f"{ACT_CAMERAS} --dataset.cache_dir={{out}}.frames", ("--dataset.cache_gb=0", cached, False)),
    *table(
        f"{ACT_CAMERAS} --dataset.root=late", ("--tolerance_s=0.02", said("despite the timestamps"), False)
    ),
    *table(
        AUGMENTED,
        ("--dataset.image_transforms.max_num_transforms=1", loss),
        ("--dataset.image_transforms.random_order=true", loss),
        ("--dataset.image_transforms.tfs='{hue: {type: ColorJitter, kwargs: {hue: [0.4, 0.5]}}}'", loss),
    ),
]


def near_base(run):
    name = "model.action_head.weight"
    return float((run.weights[name] - weights(run.lab.root / "act")[name]).abs().max()) < 1e-4


def adapter(ending):
    def see(run):
        assert run.code == 0, run.output
        (file,) = run.folder.glob("checkpoints/last/pretrained_adapter/adapter_model.safetensors")
        return next(weight for name, weight in sorted(load_file(file).items()) if name.endswith(ending))

    return see


LORA = f"train --policy.path=smolvla {on('cameras')} --peft.r=4"
STARTS = [
    *table(
        f"{ACT_CAMERAS} --seed=5",
        ("--policy.path=act", near_base, True),
        ("--policy.pretrained_path=act", near_base, True),
    ),
    *table(ACT.replace("--policy.type=act", ""), ("--policy.type=act", code, 0)),
    *table("train --steps=1", ("--config_path=run.yaml", code, 0)),
    *table(f"train --policy.path=me/act {on('demo')}", ("--policy.pretrained_revision=absent", code, 2)),
    *table(f"{TUNE} --dataset.root=other", ("--finetune.stats=checkpoint", statistic("action.mean"))),
    *table(
        f"{TUNE} --dataset.root=longer_arm --dataset.new_robot=true",
        ("--finetune.restart_resized=true", code, 0),
    ),
    *table(f"{TUNE} --dataset.root=faster", ("--finetune.allow_new_fps=true", code, 0)),
    *table(
        f"{TUNE} --dataset.root=renamed",
        ("--dataset.new_robot=true", code, 0),
        ("--dataset.joint_map='{elbow: joint_0}'", code, 0),
    ),
]
PEFT = [
    *table(
        LORA,
        ("--peft.method_type=MISS", code, 2),
        ("--peft.r=2", lambda run: len(adapter("lora_A.weight")(run)), 2),
        ("--peft.lora_alpha=16", lambda run: distance(run) / distance(run.lab.run(LORA)), near(2)),
        ("--peft.target_modules=[k_proj]", trains("k_proj"), True),
        ("--peft.full_training_modules=[lm_expert.norm]", trains("lm_expert.norm"), True),
        ("--peft.init_type=gaussian", lambda run: adapter("lora_A.weight")(run).tolist()),
    ),
]


def commits(run):
    return [path.split("/commit/")[0] for _, path in run.requests if "/commit/" in path]


def upload(run):
    name = commits(run)[0].removeprefix("/api/models/")
    card = run.lab.hub.files(name)["README.md"].decode()
    return name, run.lab.hub.repos["model", name].private, "- cubes" in card, "license: mit" in card


def wandb_run(run):
    assert run.code == 0, run.output
    records = offline_records(run.folder)
    return [
        (r.project, r.entity, r.notes, r.run_id, len(r.tags), len(records["artifact"]))
        for r in records["run"][:1]
    ]


PUSH = f"{ACT} --policy.repo_id=me/plain"
DETAILS = "--policy.repo_id=me/secret --policy.private=true --policy.tags=[cubes] --policy.license=mit"
WANDB = "--wandb.project=p --wandb.entity=e --wandb.notes=n --wandb.run_id=id --wandb.add_tags=false"
UPLOADS = [
    *table(PUSH, ("--policy.push_to_hub=true", commits, ["/api/models/me/plain"])),
    *table(f"{PUSH} --policy.push_to_hub=true", (DETAILS, upload, ("me/secret", True, True, True))),
]
TRACKERS = [
    *table(f"{ACT} --wandb.mode=offline", ("--wandb.enable=true", files("wandb/offline-run-*"), 1)),
    *table(f"{ACT} --wandb.enable=true", ("--wandb.mode=offline", files("wandb/offline-run-*"), 1)),
    *table(
        f"{ACT} --wandb.mode=offline --wandb.enable=true",
        (f"{WANDB} --wandb.disable_artifact=true", wandb_run, [("p", "e", "n", "id", 0, 0)]),
    ),
]

EFFECTS = [*RUN, *PROFILER, *OPTIMIZATION, *EMA, *DATA, *STARTS, *UPLOADS, *slowly(PEFT + TRACKERS)]
