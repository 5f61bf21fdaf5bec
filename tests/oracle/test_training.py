"""What `paceline train` writes, in LeRobot's hands, and the reverse; schedules and averages against its own."""

import json
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from paceline.cli.flags import parse_train
from paceline.config.optimizer import RAMPS
from paceline.optim.ema import Ema
from paceline.optim.presets import resolve_optimization
from paceline.optim.schedules import rate_factor
from paceline.training.run import train
from tests.data.synthetic import make_dataset
from tests.policies.tiny import TINY
from tests.training.support import FSDP, flags, series, weights

pytestmark = pytest.mark.oracle

DECAY = {"type": "cosine_decay_with_warmup", "num_warmup_steps": 9, "peak_lr": 1e-3, "decay_lr": 1e-4}
TRAPEZOID = {"type": "warmup_stable_decay", "num_warmup_steps": 7, "num_decay_steps": 11}
FROZEN = {"type": "frozen_warmup_constant", "num_warmup_steps": 6, "freeze_steps": 4}
THEIRS = "checkpoints/last/pretrained_model/train_config.json"


def typed(section, settings):
    return parse_train(["--policy.type=act", *(f"--{section}.{k}={v}" for k, v in settings.items())])


@pytest.mark.parametrize(
    "settings",
    [
        {"type": "diffuser", "name": "cosine", "num_warmup_steps": 5},
        {"type": "constant_with_warmup", "num_warmup_steps": 5},
        {"type": "cosine_annealing_with_warmup", "num_warmup_steps": 5},
        {"type": "vqbet", "num_warmup_steps": 5, "num_vqvae_training_steps": 7, "num_cycles": 1.5},
        DECAY | {"num_decay_steps": 30},
        DECAY | {"num_decay_steps": 100},
        TRAPEZOID,
        *(TRAPEZOID | {"warmup_type": ramp, "decay_type": ramp, "min_lr_ratio": 0.1} for ramp in RAMPS),
        TRAPEZOID | {"num_stable_steps": 3, "num_cycles": 1.25},
        TRAPEZOID | {"num_decay_steps": 50},
        TRAPEZOID | {"num_decay_steps": 0, "num_warmup_steps": 0},
        FROZEN,
        FROZEN | {"decay_steps": 30, "cooldown_steps": 12},
        FROZEN | {"num_warmup_steps": 0},
        FROZEN | {"num_warmup_steps": 0, "freeze_steps": 0, "cooldown_steps": 50},
    ],
)
def test_schedule(settings):
    import draccus
    from lerobot.optim.schedulers import LRSchedulerConfig

    theirs = draccus.decode(LRSchedulerConfig, settings).build(torch.optim.SGD([torch.zeros(1)], 1e-3), 40)
    schedule = resolve_optimization(typed("scheduler", settings))[1]
    ours = [rate_factor(schedule, step, 40, 1e-3) for step in range(40)]
    assert ours == pytest.approx([theirs.lr_lambdas[0](step) for step in range(40)])


@pytest.mark.parametrize(
    "settings",
    [
        {"type": "warmup"},
        {"inv_gamma": 3.0, "power": 0.5, "min_decay": 0.3, "max_decay": 0.6, "update_after_step": 4},
        {"type": "constant"},
        {"type": "constant", "decay": 0.7, "update_after_step": 2},
        {"type": "power"},
        {"type": "power", "sigma_rel": 0.28, "update_after_step": 3},
        {"type": "power", "sigma_rel": 0.01},
    ],
)
def test_average(settings):
    import draccus
    from lerobot.optim.ema import EMA, EMAConfig

    model, config = torch.nn.Linear(3, 3), typed("ema", settings).ema
    ours, theirs = (
        Ema(dict(model.named_parameters()), config),
        EMA(model, draccus.decode(EMAConfig, settings)),
    )
    assert config.enable
    for step in range(1, 40):
        model.reset_parameters()
        ours.update(1 - ours.decay(step))
        theirs.step(model)
        assert ours.decay(step) == pytest.approx(theirs.decay, rel=1e-9)
        torch.testing.assert_close(ours.weights, theirs.averages)


@pytest.fixture
def lerobot_train(monkeypatch, tmp_path):
    """Runs the real command here, and returns the episodes that it trained on and each update's rates."""
    from accelerate.state import AcceleratorState, GradientState
    from lerobot.scripts import lerobot_train as script

    def update(metrics, policy, batch, optimizer, *arguments, **keywords):
        rates = [group["lr"] for group in optimizer.param_groups if group["params"]]
        result = real_update(metrics, policy, batch, optimizer, *arguments, **keywords)
        seen["rates"] += [rates] * keywords["accelerator"].sync_gradients
        return result

    def datasets(config):
        made = real_datasets(config)
        seen["episodes"] = [each and each.episodes for each in made]
        return made

    def command(*flags):
        monkeypatch.setattr(sys, "argv", ["lerobot-train", *flags])
        try:
            script.train()
        finally:
            AcceleratorState._reset_state(reset_partial_state=True)
            GradientState._reset_state()
        return seen

    seen, real_update, real_datasets = {"rates": []}, script.update_policy, script.make_train_eval_datasets
    monkeypatch.setattr(script, "update_policy", update)
    monkeypatch.setattr(script, "make_train_eval_datasets", datasets)
    monkeypatch.setattr(script, "init_logging", lambda **_: None)
    monkeypatch.chdir(tmp_path)
    return command


@pytest.fixture(scope="module")
def vectors(tmp_path_factory):
    return make_dataset(
        tmp_path_factory.mktemp("oracle") / "data", lengths=(20,) * 5, cameras=(), env_state=True
    )


def test_we_repeat_a_run_of_lerobot_that_accumulates_and_averages(lerobot_train, vectors):
    own = [
        "--dataset.repo_id=local/data",
        "--policy.push_to_hub=false",
        "--trackio.enable=false",
        "--num_workers=0",
    ]
    asked = [
        "--steps=24",
        "--batch_size=2",
        "--accelerator.gradient_accumulation.steps=2",
        "--ema.type=power",
    ]
    asked += ["--policy.scheduler_warmup_steps=8", "--dataset.exclude_episodes=[1]"]
    theirs = lerobot_train(*flags(vectors, "theirs", *own, *asked, kind="diffusion"))

    folder = train(parse_train([f"--config_path=theirs/{THEIRS}"]))
    assert folder.parts[:2] == ("outputs", "train")
    rates, peak = [rate for (rate,) in theirs["rates"]], 1e-4
    # Its update takes the rate of the last micro-batch, which is half a step later.
    assert series(folder, "lr") == pytest.approx(rates, abs=peak / 8 * 1.001)
    assert series(folder, "lr").index(peak) == 4
    assert series(folder, "samples")[-1] == 48
    assert series(folder, "epochs")[-1] == pytest.approx(
        48 / (4 * (20 - TINY["diffusion"].get("drop_n_last_frames", 7)))
    )
    assert json.loads((folder / "config.json").read_text())["ema"]["sigma_rel"] == 0.1
    assert (folder / "checkpoints/last/pretrained_model_ema").is_dir()


@pytest.mark.parametrize(
    ("held_out", "episodes"),
    [("--dataset.eval_split=0.2", [[0, 2, 3], [4]]), ("--dataset.eval_episodes=[2]", [[0, 3, 4], None])],
)
def test_lerobot_repeats_our_run(lerobot_train, vectors, held_out, episodes):
    asked = [
        "--global_batch_size=4",
        "--batch_size=2",
        "--ema.decay=0.5",
        "--policy.scheduler_warmup_steps=4",
    ]
    asked += ["--dataset.episodes=[4,3,2,1,0]", "--dataset.exclude_episodes=[1]", "--eval_steps=3", held_out]
    ours = train(parse_train(flags(vectors, "ours", "--num_workers=0", *asked, kind="diffusion")))

    theirs = lerobot_train(f"--config_path={ours / THEIRS}")
    assert theirs["episodes"] == episodes
    (saved,) = Path("outputs/train").glob(f"*/*/{THEIRS}")
    config = json.loads(saved.read_text())
    assert (config["batch_size"], config["accelerator"]["gradient_accumulation"]["steps"]) == (2, 2)
    assert (config["ema"]["type"], config["ema"]["decay"], config["trackio"]["enable"]) == (
        "constant",
        0.5,
        False,
    )
    assert [rate for (rate,) in theirs["rates"][:4]] == pytest.approx(
        [r + 1e-4 / 8 for r in series(ours, "lr")[:4]]
    )
    assert len(theirs["rates"]) == 6


def test_lerobot_keeps_the_backbones_rate_and_stops_where_it_would_train_something_else(
    lerobot_train, tmp_path
):
    data = make_dataset(tmp_path / "data")

    def repeat(name, *asked):
        folder = train(
            parse_train(flags(data, name, "--steps=1", "--batch_size=2", "--num_workers=0", *asked))
        )
        return lerobot_train(f"--config_path={folder / THEIRS}")

    assert repeat("rates", "--optimizer.lr=1e-3", "--policy.optimizer_lr_backbone=1e-6")["rates"] == [
        [1e-3, 1e-6]
    ]
    for name, flag in {
        "dataset.image_size": "--dataset.image_size=[48,48]",
        "optimizer.type=muon": "--optimizer.type=muon",
        "optimizer.freeze": "--optimizer.freeze=[backbone]",
        "rates by parameter": "--optimizer.lr_by_name={'*.bias': 0.1}",
    }.items():
        with pytest.raises(ValueError, match=f"Only Paceline can repeat this run.*{name}"):
            repeat(name, flag)


def test_lerobot_repeats_a_fine_tune_from_the_same_weights_unless_joints_were_reordered(
    lerobot_train, vectors, tmp_path
):
    def tuned(data, name):
        asked = [
            f"--policy.path={base}",
            f"--dataset.root={data}",
            "--steps=1",
            "--num_workers=0",
            "--policy.device=cpu",
        ]
        return train(parse_train([*asked, f"--output_dir={name}"])) / THEIRS

    base = train(parse_train(flags(vectors, "base", "--steps=2", "--ema.decay=0.5")))
    lerobot_train(f"--config_path={tuned(vectors, 'alike')}", "--policy.optimizer_lr=0")
    (theirs,) = Path("outputs/train").glob("*/*")
    torch.testing.assert_close(weights(theirs), weights(base, part="pretrained_model_ema"), atol=0, rtol=0)

    info = shutil.copytree(vectors, tmp_path / "reordered") / "meta/info.json"
    content = json.loads(info.read_text())
    content["features"]["action"]["names"].reverse()
    info.write_text(json.dumps(content))
    with pytest.raises(ValueError, match="fitting of the data"):
        lerobot_train(f"--config_path={tuned(info.parents[1], 'other')}")


def test_an_adapters_settings_pass_both_ways(lerobot_train, tmp_path):
    for part in ("base", "data", "vlm"):
        shutil.copytree(Path(__file__).parents[1] / "fixtures/lora_format_1" / part, tmp_path / part)
    asked = ["--policy.path=base", "--dataset.root=data", "--steps=1", "--batch_size=2", "--num_workers=0"]
    config = parse_train([*asked, "--peft.r=2", "--peft.lora_alpha=6", "--peft.target_modules=[q_proj]"])
    lerobot_train(f"--config_path={train(replace(config, output_dir='ours')) / THEIRS}")
    (saved,) = Path("outputs/train").glob(f"*/*/{THEIRS}")
    adapter = json.loads(saved.with_name("adapter_config.json").read_text())
    assert (adapter["r"], adapter["lora_alpha"], adapter["target_modules"]) == (2, 6, ["q_proj"])
    assert parse_train([f"--config_path={saved}"]).peft == config.peft


def test_lerobot_runs_what_sharded_ranks_trained_on_video(tmp_path):
    from lerobot.configs.train import TrainPipelineConfig
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    from paceline.compat.pretrained import read_pretrained
    from paceline.config.dataset import DatasetConfig
    from paceline.data.lerobot.dataset import open_dataset
    from tests.oracle.lerobot_policies import lerobot_actions, load_with_lerobot

    data = make_dataset(tmp_path / "data", env_state=True)
    arguments = flags(
        data, tmp_path / "run", "--nproc=2", FSDP, "--steps=2", "--batch_size=2", "--optimizer.lr=1e-3"
    )
    folder = train(parse_train(arguments)) / "checkpoints/last/pretrained_model"
    loaded = load_with_lerobot(folder)  # first, since its imports register the policy types
    assert TrainPipelineConfig.from_pretrained(folder).optimizer.lr == 1e-3

    saved = read_pretrained(folder)
    policy, processor = saved.config.build().eval(), saved.config.build_processor(saved.stats)
    policy.load_state_dict(dict(saved.weights(policy)))
    raw = (
        open_dataset(DatasetConfig(root=str(data)))
        .samples(saved.config.windows())
        .gather(torch.tensor([5]).numpy())
    )
    ours = processor.actions(policy.predict(processor(raw), {}), raw)

    frame = LeRobotDataset("local/data", root=data)[5]
    observation = {key: frame[key][None] for key in saved.config.input_features}
    theirs = lerobot_actions(*loaded, observation, {})
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)
