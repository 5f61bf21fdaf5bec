"""Update rules, schedules, loss scaling and the average, each against the library that defines it."""

import copy

import pytest
import torch
from torch import nn

from paceline.config.optimizer import DIFFUSER_SHAPES, EmaConfig, OptimizerConfig, SchedulerConfig
from paceline.config.parallel import GradScalerConfig
from paceline.config.train import TrainConfig
from paceline.errors import UserError
from paceline.optim.clipping import GradientGuard
from paceline.optim.ema import Ema
from paceline.optim.muon import orthogonalize
from paceline.optim.optimizer import Optimizer
from paceline.optim.presets import resolve_optimization
from paceline.optim.schedules import rate_factor
from paceline.policies.act.config import ACTConfig
from paceline.policies.diffusion.config import DiffusionConfig
from paceline.policies.pi0.config import Pi0Config

CPU = torch.device("cpu")


def resolve(policy=None, optimizer=None, scheduler=None, **settings):
    optimizer, scheduler = OptimizerConfig(**optimizer or {}), SchedulerConfig(**scheduler or {})
    return resolve_optimization(
        TrainConfig(policy or ACTConfig(), optimizer=optimizer, scheduler=scheduler, **settings)
    )


def make_model(bias=True):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 12, bias=bias), nn.Tanh(), nn.Linear(12, 5, bias=bias))


def loss_of(model, step):
    inputs = torch.randn(32, 6, generator=torch.Generator().manual_seed(step))
    return (model(inputs) - inputs[:, :5]).square().sum()


def flat(model):
    return nn.utils.parameters_to_vector(model.parameters()).detach()


def train_ours(model, settings, scaled=False, poisoned=()):
    optimizer = Optimizer(model, resolve(optimizer=settings)[0])
    guard = GradientGuard(settings.get("grad_clip_norm", 0), scaled, CPU, GradScalerConfig())
    for step in range(8):
        (loss_of(model, step) * guard.scale * (torch.inf if step in poisoned else 1)).backward()
        _, divisor, skip = guard.assess(optimizer.gradient_norm(CPU))
        optimizer.step(1.0, divisor, skip, is_first=step == 0)
    return guard


@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize(
    ("kind", "theirs", "settings"),
    [
        ("adam", torch.optim.Adam, {"betas": (0.8, 0.9), "eps": 1e-3}),
        ("adamw", torch.optim.AdamW, {}),
        ("sgd", torch.optim.SGD, {}),
        ("sgd", torch.optim.SGD, {"momentum": 0.9, "dampening": 0.3}),
        ("sgd", torch.optim.SGD, {"momentum": 0.9, "nesterov": True}),
    ],
)
def test_equals_torchs_scaler_clipping_and_optimizer(kind, theirs, settings, scaled):
    settings = {"lr": 0.05, "weight_decay": 0.1} | settings
    ours, reference = make_model(), make_model()
    guard = train_ours(ours, {"type": kind, "grad_clip_norm": 5.0} | settings, scaled, poisoned=(3, 4))

    optimizer, scaler = theirs(reference.parameters(), **settings), torch.amp.GradScaler("cpu")
    for step in range(8):
        optimizer.zero_grad()
        scaler.scale(loss_of(reference, step) * (torch.inf if step in (3, 4) else 1)).backward()
        scaler.unscale_(optimizer)
        assert not nn.utils.clip_grad_norm_(reference.parameters(), 5.0) < 5
        scaler.step(optimizer)
        scaler.update()
    torch.testing.assert_close(flat(ours), flat(reference))
    assert (guard.skipped, guard.scale) == (2, scaler.get_scale() if scaled else 1)
    assert guard.longest_streak == (0 if scaled else 2)


def test_the_loss_scale_grows_after_2000_good_steps():
    guard = GradientGuard(0, True, CPU, GradScalerConfig())
    for _ in range(1999):
        guard.assess(torch.tensor(1.0))
    assert guard.scale == 65536
    assert guard.assess(torch.tensor(65536.0))[:2] == (1, 65536)
    assert guard.scale == 131072


def test_the_loss_scale_follows_torchs_under_other_settings():
    settings = {"init_scale": 64.0, "growth_factor": 3.0, "backoff_factor": 0.25, "growth_interval": 2}
    guard, theirs = (
        GradientGuard(0, True, CPU, GradScalerConfig(**settings)),
        torch.GradScaler("cpu", **settings),
    )
    weight = torch.ones((), requires_grad=True)
    for gradient in (1, 1, 1, torch.inf, 1, 1, torch.inf, torch.inf):
        weight.grad = None
        theirs.scale(weight * gradient).backward()
        guard.assess(weight.grad.clone())
        theirs.step(torch.optim.SGD([weight], 0))
        theirs.update()
        assert guard.scale == theirs.get_scale()


def test_a_trapezoid_ends_with_the_run_and_takes_no_length_from_a_cosine():
    asked = {"type": "warmup_stable_decay", "num_warmup_steps": 2, "decay_type": "linear"}
    schedule = resolve(scheduler=asked | {"num_decay_steps": 4})[1]
    assert [rate_factor(schedule, step, 8, 1) for step in range(8)] == [0, 0.5, 1, 1, 1, 0.75, 0.5, 0.25]
    with pytest.raises(UserError, match=r"needs --scheduler\.num_decay_steps"):
        resolve(Pi0Config(), scheduler=asked)


def test_muon_follows_torchs_which_rounds_to_bf16():
    ours, reference = make_model(bias=False), make_model(bias=False)
    start = flat(ours)
    train_ours(ours, {"type": "muon", "lr": 0.02, "weight_decay": 0.5}, poisoned=(3,))
    optimizer = torch.optim.Muon(reference.parameters(), 0.02, 0.5, adjust_lr_fn="match_rms_adamw")
    for step in (0, 1, 2, 4, 5, 6, 7):
        optimizer.zero_grad()
        loss_of(reference, step).backward()
        optimizer.step()
    assert (flat(ours) - flat(reference)).norm() < 0.03 * (flat(reference) - start).norm()


def test_muon_updates_a_kernel_as_the_matrix_that_it_flattens_to():
    linear = make_model(bias=False)
    kernel = nn.Conv1d(2, 12, 3, bias=False)
    kernel.weight.data = linear[0].weight.detach().clone().view(12, 2, 3)
    convolving = nn.Sequential(nn.Unflatten(1, (2, 3)), kernel, nn.Flatten(), *make_model(bias=False)[1:])
    train_ours(linear, {"type": "muon", "lr": 0.02})
    train_ours(convolving, {"type": "muon", "lr": 0.02, "include_convolutions": True})
    torch.testing.assert_close(flat(convolving), flat(linear))


def test_muon_takes_matrices_and_leaves_the_rest_to_adamw():
    model = nn.ModuleDict(
        {"linear": nn.Linear(4, 4), "conv": nn.Conv1d(4, 4, 3), "table": nn.Embedding(4, 4)}
    )
    state = Optimizer(model, resolve(optimizer={"type": "muon"})[0]).state
    assert [name for name in state if name.endswith("momentum")] == ["linear.weight/momentum"]
    assert sum(name.endswith("exp_avg") for name in state) == 4
    values = torch.linalg.svdvals(
        orthogonalize(torch.randn(30, 10, generator=torch.Generator().manual_seed(0)))
    )
    assert 0.6 < values.min() < values.max() < 1.3


@pytest.mark.parametrize("name", DIFFUSER_SHAPES)
def test_schedules_equal_diffusers(name):
    from diffusers.optimization import get_scheduler

    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1e-4)
    theirs = get_scheduler(name, optimizer, num_warmup_steps=5, num_training_steps=30).lr_lambdas[0]
    ours = SchedulerConfig(type="diffuser", name=name, num_warmup_steps=5)
    assert [rate_factor(ours, step, 30, 1e-4) for step in range(30)] == pytest.approx(
        list(map(theirs, range(30)))
    )


@pytest.mark.slow
def test_the_average_equals_diffusers():
    from diffusers.training_utils import EMAModel

    model = make_model()
    ours = Ema(dict(model.named_parameters()), EmaConfig(update_after_step=2, inv_gamma=2.0, max_decay=0.6))
    theirs = EMAModel(
        copy.deepcopy(model).parameters(), 0.6, 0, 2, use_ema_warmup=True, inv_gamma=2, power=0.75
    )
    for step in range(1, 12):
        nn.utils.vector_to_parameters(torch.randn_like(flat(model)), model.parameters())
        ours.update(1 - ours.decay(step))
        theirs.step(model.parameters())
        torch.testing.assert_close(list(ours.weights.values()), theirs.shadow_params)


def test_a_flag_overrides_the_preset_and_keeps_the_rest():
    optimizer, scheduler = resolve(DiffusionConfig(), {"lr": 1e-3}, {"num_warmup_steps": 7})
    assert (optimizer.type, optimizer.lr, optimizer.betas) == ("adam", 1e-3, (0.95, 0.999))
    assert (scheduler.type, scheduler.name, scheduler.num_warmup_steps) == ("diffuser", "cosine", 7)
    assert resolve(scheduler={"num_warmup_steps": 7})[1].type == "constant_with_warmup"
    assert resolve(DiffusionConfig(), use_policy_training_preset=False)[0].betas == (0.9, 0.999)


def test_either_name_of_the_peak_rate_sets_both():
    decay = {
        "type": "cosine_decay_with_warmup",
        "num_warmup_steps": 1,
        "num_decay_steps": 9,
        "decay_lr": 1e-6,
    }
    for optimizer, scheduler in (
        resolve(None, {"lr": 0.5}, decay),
        resolve(None, {}, decay | {"peak_lr": 0.5}),
    ):
        assert optimizer.lr == scheduler.peak_lr == 0.5


@pytest.mark.parametrize(
    ("optimizer", "scheduler", "message"),
    [
        ({"momentum": 0.9}, {}, "--optimizer.type to sgd or muon"),
        ({"type": "sgd", "nesterov": True}, {}, "needs --optimizer.momentum"),
        ({}, {"type": "cosine_decay_with_warmup"}, "needs --scheduler.num_warmup_steps"),
        ({"lr_by_name": {"backbon.*": 0.1}}, {}, "matches no parameter. Their names start with: 0, 2"),
    ],
)
def test_what_cannot_apply_is_refused(optimizer, scheduler, message):
    with pytest.raises(UserError, match=message):
        Optimizer(make_model(), resolve(None, optimizer, scheduler)[0])
