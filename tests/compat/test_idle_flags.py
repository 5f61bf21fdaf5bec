"""A flag that another setting would leave without effect wins, is refused, or is said to be idle."""

import re
import shlex
from fnmatch import filter as matching

import pytest

from paceline.cli.flags import parse_eval, parse_train
from paceline.cli.main import main
from paceline.compat import idle_flags as idle
from paceline.config.conventions import _CONVENTIONS, run_settings
from paceline.config.registry import POLICY_TYPES, config_class
from paceline.config.train import TrainConfig
from paceline.errors import UserError
from tests.data.synthetic import make_dataset
from tests.training.support import flags, run, series

ACT, DIFFUSION, PI0 = (f"--policy.type={kind}" for kind in ("act", "diffusion", "pi0"))


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return make_dataset(tmp_path_factory.mktemp("idle") / "data", env_state=True)


@pytest.fixture(scope="module")
def trained(data):
    return run(flags(data, data.with_name("run"), "--steps=1", "--policy.feedforward_activation=gelu"))


def parse(line):
    return parse_train(shlex.split(line))


@pytest.mark.parametrize(
    ("context", "flag", "cause"),
    [
        (f"{ACT} --optimizer.lr=1e-3", "--policy.optimizer_lr=1e-5", "contradicts --optimizer.lr=0.001"),
        (f"{PI0} --scheduler.peak_lr=1e-3", "--policy.optimizer_lr=1e-4", "contradicts --scheduler.peak_lr"),
        (f"{PI0} --optimizer.betas=[0,0]", "--policy.optimizer_betas=[0.5,0]", "--optimizer.betas"),
        (f"{ACT} --optimizer.lr_by_name='{{backbone: 0}}'", "--policy.optimizer_lr_backbone=1", "lr_by_name"),
        (f"{ACT} --use_policy_training_preset=false", "--policy.optimizer_lr_backbone=1e-5", "preset=false"),
        (f"{DIFFUSION} --scheduler.num_warmup_steps=1", "--policy.scheduler_warmup_steps=2", "contradicts"),
        (f"{ACT} --ema.decay=0.9", "--ema.power=1", "with --ema.decay=0.9"),
        (f"{ACT} --save_epochs=1", "--save_freq=5", "contradicts --save_epochs"),
        (f"{ACT} --eval_epochs=1", "--eval_steps=5", "contradicts --eval_epochs"),
        (f"{ACT} --optimizer.type=sgd", "--optimizer.dampening=0.5", "without --optimizer.momentum"),
        (ACT, "--dataset.image_transforms.random_order=true", "Add --dataset.image_transforms.enable=true"),
        (ACT, "--policy.pretrained_revision=v1", "Add --policy.path"),
        (DIFFUSION, "--policy.beta_end=0.1", "with --policy.beta_schedule=squaredcos_cap_v2"),
        (PI0, "--policy.relative_exclude_joints=[claw]", "Add --policy.use_relative_actions=true"),
        (
            "--policy.type=smolvla",
            "--policy.freeze_vision_encoder=false",
            "Add --policy.train_expert_only=false",
        ),
        ("--policy.path=RUN", "--policy.pretrained_backbone_weights=IMAGENET1K_V1", "Start a new policy"),
        ("--policy.path=RUN", "--policy.pretrained_path=other", "both name the first weights"),
    ],
)
def test_a_flag_that_would_be_overlooked_is_refused(context, flag, cause, trained):
    context = context.replace("RUN", str(trained))
    parse(context)
    with pytest.raises(UserError, match=re.escape(cause)) as refusal:
        parse(f"{context} {flag}")
    assert flag.partition("=")[0] in str(refusal.value)


@pytest.mark.parametrize(
    ("context", "flag"),
    [
        (f"{ACT} --policy.use_vae=false", "--policy.kl_weight=1"),
        (f"{ACT} --dataset.image_transforms.enable=false", "--dataset.image_transforms.random_order=true"),
        (f"{DIFFUSION} --optimizer.type=sgd", "--policy.optimizer_eps=1"),
        (f"{DIFFUSION} --scheduler.name=constant", "--policy.scheduler_warmup_steps=5"),
        (f"{PI0} --scheduler.type=constant", "--policy.scheduler_decay_lr=0"),
        (DIFFUSION, "--policy.compile_mode=default"),
        (f"{ACT} --accelerator.mixed_precision=no", "--policy.use_amp=true"),
        (f"{ACT} --accelerator.mixed_precision=bf16", "--policy.dtype=float16"),
        (ACT, "--policy.repo_id=me/policy"),
        (ACT, "--trackio.disable_artifact=false"),
        (ACT, "--wandb.project=cubes"),
        (ACT, "--eval.n_episodes=3"),
    ],
)
def test_a_harmless_or_deliberately_idle_flag_is_named(context, flag, capsys):
    parse(context)
    assert capsys.readouterr().err == ""
    parse(f"{context} {flag}")
    assert capsys.readouterr().err.startswith(f"{flag.partition('=')[0]} has no effect with")


def test_flags_that_agree_or_ask_for_nothing_pass_in_silence(capsys):
    parse(f"{DIFFUSION} --policy.optimizer_lr=0.1 --optimizer.lr=0.1 --policy.beta_end=0.02 --eval_freq=0")
    parse(f"{ACT} --policy.use_amp=false --accelerator.mixed_precision=bf16 --save_freq=0 --save_epochs=1")
    assert capsys.readouterr().err == ""


def test_eval_names_the_flags_of_training(trained, capsys):
    parse_eval([f"--policy.path={trained}", "--env.type=demo", "--policy.dropout=0.5"])
    assert capsys.readouterr().err == "--policy.dropout has no effect: it is for training.\n"


def test_a_file_is_judged_as_flags_are_and_gives_way_to_them(tmp_path):
    (file := tmp_path / "run.yaml").write_text("policy: {type: act, optimizer_lr: 0.1}\noptimizer: {lr: 0.2}")
    with pytest.raises(UserError, match="contradicts"):
        parse(f"--config_path={file}")
    assert parse(f"--config_path={file} --optimizer.lr=0.3").optimizer.lr == 0.3
    assert parse(f"--config_path={file} --policy.optimizer_lr=0.3").optimizer.lr is None


def test_a_policys_rates_override_those_that_a_run_resolved(data, tmp_path, capsys):
    first = run(flags(data, tmp_path / "first", "--steps=1", "--policy.optimizer_lr_backbone=1e-6"))
    rates = ["--policy.optimizer_lr=0.001", "--policy.optimizer_lr_backbone=0.0005"]
    second = run([f"--config_path={first}/config.json", f"--output_dir={tmp_path}/second", *rates])
    assert series(second, "lr") == [0.001]
    assert "{'backbone.*': 0.0005}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("rates", "frozen", "refused"),
    [
        ("{encoder: 0.1, encoder.layers.0: 0.2}", "[]", "encoder.layers.0"),
        ("{decoder: 0.1}", "[decoder]", "decoder"),
        ("{encoder.layers.0.attention: 0.2, encoder: 0.1}", "[backbone]", None),
        ("{'*': 0.1}", "[]", None),
    ],
)
def test_a_rate_by_name_must_reach_a_parameter_that_trains(rates, frozen, refused, data, tmp_path):
    own = ["--optimizer.lr=0.01", f"--optimizer.lr_by_name={rates}", f"--optimizer.freeze={frozen}"]
    line = flags(data, tmp_path / "run", "--steps=1", *own)
    if refused:
        with pytest.raises(UserError, match=f"'{refused}' in --optimizer.lr_by_name has no effect"):
            run(line)
    else:
        assert len(series(run(line))) == 1


def test_weights_are_not_loaded_under_other_settings_unasked(trained):
    line = f"{ACT} --policy.pretrained_path={trained}"
    with pytest.raises(UserError, match=r"with --policy.n_heads=2 --policy.feedforward_activation=gelu, "):
        parse(line)
    parse(f"{line} --policy.n_heads=2 --policy.feedforward_activation=relu")


def test_a_run_that_began_with_an_idle_flag_goes_on(data, tmp_path, monkeypatch, capsys):
    line = flags(data, tmp_path / "run", "--steps=1", "--save_freq=5", "--save_epochs=1")
    with monkeypatch.context() as patch:
        patch.setattr(idle, "_overruled", lambda *arguments: [])
        run(line)
    assert len(series(run([*line, "--steps=2"]))) == 2
    assert "contradicts" in capsys.readouterr().err
    with pytest.raises(SystemExit, match="2"):
        main(["train", *line, "--allow_changes=true"])


def test_every_rule_names_settings_that_exist():
    runs = [run_settings(TrainConfig, config_class(kind)) for kind in POLICY_TYPES]
    named = {f"policy.{pattern}" for pattern in _CONVENTIONS}
    for setting in (setting for each in runs for setting in each.values()):
        named |= {rule[0].partition(".backbone")[0] for rule in setting.rules} | {setting.instead_of or "*"}
    assert [pattern for pattern in named if not matching(set().union(*runs), pattern)] == []
