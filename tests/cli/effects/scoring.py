"""What the flags of validation, of rollouts in training and of `paceline eval` do."""

import av

from tests.cli.effects.lab import code, files, new, said, slowly, steps_with, table
from tests.cli.effects.policies import ACT

INFO = "eval_info.json"


def episodes(name):
    def see(run):
        assert run.code == 0, run.output
        return run.json(max(run.folder.rglob(INFO)))["per_task"][0]["metrics"][name]

    return see


def video(run):
    with av.open(min(run.folder.rglob("*.mp4"))) as file:
        stream = file.streams.video[0]
        return {"fps": stream.average_rate, "size": (stream.height, stream.width)}


def simulators(run):
    """Those in this process."""
    return len(run.calls["simulator"])


rewards = episodes("sum_rewards")
HELD_OUT = f"{ACT} --steps=4 --dataset.eval_split=0.3"
validated = steps_with("val/loss")
FROZEN = f"{HELD_OUT} --eval_steps=1 --optimizer.lr=0"
VALIDATION = [
    *table(
        HELD_OUT,
        ("--eval_steps=3", validated, [3, 4]),
        ("--eval_epochs=0.7", validated, [2, 4]),
        ("--max_eval_samples=5", lambda run: run.json(max(run.folder.glob("val*/*.json")))["n_samples"], 5),
        ("--validation.at_start=true", validated, [0, 4]),
        ("--validation.best_metric=val/loss", said("The best val/loss was"), True),
    ),
    *table(FROZEN, ("--validation.patience=2", validated, [1, 2, 3])),
]

SHORT = "--env.episode_length=6 --eval.n_episodes=2 --eval.n_videos=0"
KEYPOINTS = "--env.type=pusht --env.episode_length=2 --eval.n_episodes=1 --eval.n_videos=1 --eval.use_async_envs=false"


def rollouts(demo, pusht):
    """The flags that both commands take."""
    filmed = f"{demo} --eval.n_videos=1"
    return [
        *table(
            demo,
            ("--env.task=choose --eval.n_episodes=8", lambda run: len(set(episodes("prompts")(run))), 2),
            ("--env.episode_length=3", episodes("lengths"), [3, 3]),
            ("--eval.max_episode_steps=2", episodes("lengths"), [2, 2]),
            ("--env.prompt=Go", episodes("prompts"), ["Go", "Go"]),
            ("--env.kwargs='{swap_instructions: true}'", episodes("prompts"), ["Move to the blue disc."] * 2),
            ("--eval.n_episodes=3", episodes("lengths"), [6, 6, 6]),
            ("--eval.n_videos=1", files("**/*.mp4"), 1),
            ("--eval.film_failures=true", files("**/*.mp4"), 1),
            ("--eval.batch_size=1", simulators, 1),
        ),
        *table(demo, ("--eval.use_async_envs=true", simulators, 0)),
        *table(filmed, ("--env.fps=7", lambda run: video(run)["fps"], 7)),
        *table(
            pusht,
            ("--env.type=demo", code, 2),
            ("--env.obs_type=pixels", code, 2),
            (
                "--env.visualization_height=96 --env.visualization_width=128",
                lambda run: video(run)["size"],
                (96, 128),
            ),
        ),
    ]


SIMULATED = f"{new('act', 'demo')} --env.type=demo {SHORT}"
IN_TRAINING = [
    *VALIDATION,
    *slowly(rollouts(SIMULATED, f"{new('act', 'keypoints')} {KEYPOINTS}")),
    *table(f"{SIMULATED} --steps=3", ("--env_eval_freq=2", steps_with("eval/pc_success"), [2, 3])),
]

PLAY = f"--env.type=demo {SHORT} --policy.device=cpu"
EVAL = f"eval --policy.path=player {PLAY}"
DATA = "eval --policy.path=scorer --policy.device=cpu"
ANY_DATA = f"{DATA} --require_held_out=false"


def scored(run):
    assert run.code == 0, run.output
    return [episode["episode_index"] for episode in run.json(run.folder / "held_out.json")["per_episode"]]


_LIBERO = "libero/test_libero.py::test_the_same_actions_give_the_same_trajectory_and_pictures_after_any_other_episode"
_METAWORLD = "envs/test_suites.py::test_pictures_have_the_size_asked_for_and_outlast_another_tasks_scene"
IN_SUITES = {
    "env.task_ids": "envs/test_suites.py::test_mt10_is_a_list_of_tasks_and_a_part_of_it_keeps_its_one_hot",
    **{f"env.observation_{side}": _METAWORLD for side in ("height", "width")},
    **{f"env.{name}": _LIBERO for name in ("camera_name", "camera_name_mapping", "control_mode")},
    **{f"env.{name}": _LIBERO for name in ("init_states", "hard_reset")},
}
IN_EVAL = [
    *table(DATA, ("--require_held_out=false", code, 0)),
    *table(
        ANY_DATA,
        ("--dataset.root=short", scored, [0]),
        ("--dataset.repo_id=me/data", scored, [0]),
        ("--dataset.episodes=[1]", scored, [1]),
        ("--dataset.exclude_episodes=[0]", scored),
    ),
    *table(f"{ANY_DATA} --dataset.repo_id=me/data", ("--dataset.revision=long", scored)),
    *table(EVAL, ("--compare=[denoiser]", files(f"*/{INFO}"), 2), ("--latency.steps=2", rewards)),
    *table(f"{EVAL} --latency.steps=1", ("--latency.join=switch", rewards)),
    *rollouts(EVAL, f"eval --policy.path=pusher --policy.device=cpu {KEYPOINTS}"),
    *table(
        EVAL,
        ("--tf32=false", lambda run: run.tf32, False),
        ("--seed=7", episodes("seeds"), [7, 8]),
        ("--policy.path=denoiser", rewards),
        ("--accelerator.cuda_graphs=true", code, 2),
        ("--policy.n_action_steps=1", rewards),
        ("--policy.use_amp=true", rewards),
        ("--policy.device=cuda:99", code, 2),
        ("--policy.push_to_hub=true", said("--policy.push_to_hub has no effect"), True),
        ("--accelerator.mixed_precision=bf16", rewards),
        ("--ema.use_for_eval=false", rewards),
        ("--rename_map='{observation.image: observation.images.side}'", code, 2),
        ("--output_dir={out}/inner", files(f"inner/{INFO}"), 1),
    ),
    *table(f"{EVAL} --output_dir=null", ("--job_name=cubes", said(f"_cubes/{INFO}"), True)),
    *table(f"{EVAL} --policy.n_action_steps=1", ("--policy.temporal_ensemble_coeff=0.1", rewards)),
    *table(
        f"{EVAL} --policy.path=denoiser",
        ("--policy.num_inference_steps=5", rewards),
        ("--policy.noise_scheduler_type=DDIM", rewards),
    ),
    *table(f"{EVAL} --policy.path=me/act", ("--policy.pretrained_revision=absent", code, 2)),
]
