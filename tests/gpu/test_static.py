"""What can be known of a GPU's step without one. Each check has a wrong twin, which it must catch."""

import contextlib
from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch._dynamo.exc import Unsupported
from torch._dynamo.utils import counters
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensorMode,
)
from torch.utils._pytree import tree_map_only

from paceline.config.optimizer import OptimizerConfig
from paceline.config.parallel import CompileConfig, ProfilerConfig
from paceline.distributed.parallelize import parallelize
from paceline.distributed.world import World
from paceline.inference.predictor import PolicyPredictor
from paceline.launch.placement import Placement
from paceline.policies.flow.two_streams import TwoStreamLayer
from paceline.training.meter import Meter
from paceline.training.setup.model import build_trainable
from paceline.training.step import TrainStep, _Pace
from tests.gpu.support import as_on_a_gpu, each_policy, tiny_rig

CPU = World(Placement(), torch.device("cpu"))


@pytest.fixture(autouse=True)
def standard_kernels():
    with as_on_a_gpu(CPU.device):
        yield


def run_on_fake_tensors(kind, precision, device, spoil=None):
    """A whole step and a prediction. Fake tensors have no values to read, and refuse to mix devices."""
    device = torch.device(device)
    with contextlib.ExitStack() as stack:
        rig = stack.enter_context(
            tiny_rig(kind, CPU, precision, settings={"optimizer": OptimizerConfig(type="adamw")})
        )
        real, inputs = rig.train_step, (rig.loader.take(), rig.observations(0))
        if device.type == "cuda":
            pretend_cuda(stack)
        mode = stack.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
        inputs = tree_map_only(torch.Tensor, lambda tensor: mode.from_tensor(tensor).to(device), inputs)
        micro, (batch, draws) = inputs
        # The fused update has no fake form for a rate that is a tensor. test_graphs.py has the real one.
        pace = _Pace(0.5, torch.empty((), device=device), is_first=False)
        world, dtype = World(Placement(), device), replace(real.precision, device_type=device.type)
        with torch.device(device):
            policy = build_trainable(real.config, dtype, meta=False)
        with (
            mock.patch.object(policy, "to"),
            mock.patch.object(policy, "skippable", list),
        ):  # fakes don't move
            model = parallelize(policy, real.layout, dtype, world)
        if spoil:
            spoil(policy)
        rig.processor.to(device)
        train_step = TrainStep(
            real.config, policy, model, real.layout, dtype, real.plan, real.progress, world
        )
        rows, _ = train_step._without_collectives(rig.loader, [micro], pace)
        with torch.no_grad():
            actions = PolicyPredictor(policy.eval(), rig.processor, device, dtype.autocast).actions(
                batch, draws
            )
        return [*rows[0].values(), rows[1]["grad_norm"], actions]


def pretend_cuda(stack):
    """CUDA's rules for autocast apply, but autograd needs a driver, so gradients are made up."""

    def backward(train_step, loss):
        for parameter in train_step.optimizer.parameters.values():
            parameter.grad = torch.empty_like(parameter)

    def autocast(*arguments, real=torch.autocast, **keywords):
        with mock.patch.multiple(torch.cuda, is_available=lambda: True, is_bf16_supported=lambda: True):
            return real(*arguments, **keywords)

    stack.enter_context(mock.patch.object(TrainStep, "_backward", backward))
    stack.enter_context(mock.patch("torch.autocast", autocast))


@pytest.mark.parametrize("device", ["cpu", "cuda:0"])
@each_policy(("act", "bf16"))
def test_a_step_needs_no_value_and_stays_on_its_device(kind, precision, device):
    results = run_on_fake_tensors(kind, precision, device)
    assert {(each.device, each.dtype) for each in results} == {(torch.device(device), torch.float32)}


@pytest.mark.parametrize(
    ("change", "error"),
    [
        (lambda x: x * x.max().item(), DataDependentOutputException),
        (lambda x: x * x[x > 0].sum(), DynamicOutputShapeException),
        (lambda x: x + torch.ones(x.shape), RuntimeError),
    ],
    ids=["item", "mask", "host tensor"],
)
def test_fake_tensors_catch_a_wrong_step(change, error):
    def spoil(policy):
        policy.action_in_proj.register_forward_hook(lambda _, __, output: change(output))

    with pytest.raises(error, match=r"two (different )?devices" if error is RuntimeError else None):
        run_on_fake_tensors("pi0", "no", "cuda:0", spoil)


def test_a_metric_that_a_module_made_on_the_host_joins_the_others():
    """By itself, since fake tensors let scalars of two devices be stacked, and real ones don't."""
    meter = Meter(World(Placement(), torch.device("cuda", 0)), ProfilerConfig())
    with FakeTensorMode():
        meter.add({"accuracy": torch.empty(())})
    assert [each.device.type for each in meter._sums.values()] == ["cuda"]


def graphs_compiled(kind, precision, augment=True):
    """How many there are after each of six steps, which reach into the second epoch."""
    torch.compiler.reset()
    counters.clear()
    counts = []
    settings = CompileConfig(enable=True, backend="eager", fullgraph=True)
    with tiny_rig(kind, CPU, precision, augment=augment, compile=settings) as rig:
        for _ in range(6):
            rig.step()
            counts.append(counters["stats"]["unique_graphs"])
    return counts


@each_policy()
def test_blocks_compile_whole_and_only_in_the_first_step(kind, precision):
    first, *later = graphs_compiled(kind, precision)
    assert first > 0
    assert set(later) == {first}


@pytest.mark.slow
def test_the_cache_of_frozen_outputs_compiles_once_more():
    counts = graphs_compiled("smolvla", "no", augment=False)
    assert counts[0] == counts[3] < counts[4] == counts[5]


@contextlib.contextmanager
def after_each_layer(change):
    finish = TwoStreamLayer._run_expert
    with mock.patch.object(TwoStreamLayer, "_run_expert", lambda *given: change(finish(*given))):
        yield


@pytest.mark.slow
def test_a_graph_break_is_caught():
    with after_each_layer(lambda x: x if x.sum() > 0 else -x), pytest.raises(Unsupported):
        graphs_compiled("pi0", "no")


@pytest.mark.slow
def test_a_recompilation_is_caught():
    step, late = TrainStep.run, [False]

    def counted(train_step, loader):
        late[0] = train_step.progress.step > 3
        step(train_step, loader)

    with mock.patch.object(TrainStep, "run", counted), after_each_layer(lambda x: -x if late[0] else x):
        counts = graphs_compiled("pi0", "no")
    assert counts[-1] > counts[0]
