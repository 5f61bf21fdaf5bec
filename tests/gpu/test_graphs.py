"""A replayed step or prediction is the eager one. On a CPU, a tape of operators stands in for the graph."""

import subprocess
import sys
from unittest import mock

import pytest
import torch

from benchmarks.gpu.tape import HostAccess, TapeRecorder
from paceline.config.optimizer import OptimizerConfig
from paceline.config.parallel import AccumulationConfig, ActivationCheckpointingConfig
from paceline.device.cuda_graphs import WARM_UP_CALLS, Graphed
from paceline.distributed.buffers import RunningStats
from paceline.distributed.world import World
from paceline.launch.placement import Placement
from paceline.training.step import TrainStep
from tests.gpu.support import STEPS, as_on_a_gpu, each_policy, gap, rounding, tiny_rig, train, trained

# The first step, those that warm up, and the one that is recorded.
STEPS_IN_PYTHON = 1 + WARM_UP_CALLS + 1


@each_policy(("act", "no"), ("pi05", "fp16"))
def test_replayed_steps_are_the_eager_ones(world, kind, precision):
    eager, graphed = (trained(kind, world, precision, cuda_graphs=graphs) for graphs in (False, True))
    assert (eager.forward_calls, graphed.forward_calls) == (STEPS, STEPS_IN_PYTHON)
    assert gap(graphed, eager) <= rounding(world, precision)


SETTINGS = {
    "adamw": {"settings": {"optimizer": OptimizerConfig(type="adamw", lr=2**-12, eps=1e-3)}},
    "muon": {"settings": {"optimizer": OptimizerConfig(type="muon", lr=2**-12, eps=1e-3)}},
    "damped": {"settings": {"optimizer": OptimizerConfig(type="sgd", lr=2**-8, momentum=0.5, dampening=0.5)}},
    "accumulated": {"gradient_accumulation": AccumulationConfig(2)},
    "recomputed": {"activation_checkpointing": ActivationCheckpointingConfig("full")},
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SETTINGS)
def test_other_settings_replay_too(world, name):
    kind = "diffusion" if name == "recomputed" else "act"  # for its BatchNorm
    eager, graphed = (trained(kind, world, cuda_graphs=graphs, **SETTINGS[name]) for graphs in (False, True))
    assert graphed.forward_calls * STEPS == eager.forward_calls * STEPS_IN_PYTHON
    assert gap(graphed, eager) <= rounding(world)


@pytest.mark.gpu
def test_a_replay_recomputes_with_the_dropout_masks_of_its_forward_pass():
    """A tape can't show this, since setting a generator's state is no operator."""
    world = World(Placement(), torch.device("cuda", 0))
    with as_on_a_gpu(world.device):
        graphed = trained("act", world, cuda_graphs=True, **SETTINGS["recomputed"])
        assert gap(graphed, trained("act", world)) <= rounding(world)


@pytest.mark.slow
def test_steps_replay_once_the_frozen_outputs_are_cached(world):
    eager, graphed = (
        trained("smolvla", world, steps=14, augment=False, cuda_graphs=each) for each in (False, True)
    )
    assert 4 + WARM_UP_CALLS < graphed.forward_calls < 14
    assert gap(graphed, eager) <= rounding(world)


def with_a_bad_batch(rig, step):
    take = rig.loader.take

    def poisoned():
        micro = take()
        micro.draws["noise"].mul_(torch.nan if rig.train_step.progress.step == step else 1)
        camera = rig.train_step.config.policy.cameras[0]
        return micro._replace(
            batch=micro.batch | {camera: micro.batch[camera] // rig.train_step.progress.step}
        )

    rig.loader.take = poisoned
    outcome = train(rig)
    assert rig.train_step.guard.skipped == 1
    outcome.losses.nan_to_num_()
    return outcome


def rebinding_settle(stats, skip):
    stats._before_step = torch.where(skip.bool(), stats._before_step, stats._read())
    stats._write(stats._before_step)


@pytest.mark.slow
def test_a_replayed_step_is_skipped_as_an_eager_one_is(world):
    def outcome(graphs):
        with tiny_rig("diffusion", world, cuda_graphs=graphs) as rig:
            return with_a_bad_batch(rig, step=8)

    eager = outcome(False)
    assert gap(outcome(True), eager) <= rounding(world)
    if world.device.type == "cpu":  # a GPU would read freed memory
        with mock.patch.object(RunningStats, "settle", rebinding_settle):
            assert gap(outcome(True), eager) > 0.01


def test_a_rate_that_stays_on_the_host_is_noticed(world):
    update = TrainStep._update

    def frozen_at_recording(train_step, pace):
        return update(train_step, pace._replace(rate_factor=train_step._rate_factor()))

    with mock.patch.object(TrainStep, "_update", frozen_at_recording):
        assert gap(trained("pi0", world, cuda_graphs=True), trained("pi0", world)) > 0.1


@each_policy(("diffusion", "no"), ("smolvla", "bf16"))
def test_replayed_predictions_are_the_eager_ones(world, kind, precision):
    def predictions(graphs):
        with tiny_rig(kind, world, precision, cuda_graphs=graphs) as rig:
            policy, predictor = rig.train_step.policy, rig.predictor()
            with (
                predictor.evaluating(),
                mock.patch.object(policy, "predict", wraps=policy.predict) as predict,
            ):
                cases = map(rig.observations, range(WARM_UP_CALLS + 3))
                chunks = [predictor.actions(predictor.to_device(batch), draws) for batch, draws in cases]
            return torch.stack(chunks), predict.call_count

    (eager, _), (graphed, calls) = predictions(False), predictions(True)
    assert calls == WARM_UP_CALLS + 1
    assert not torch.equal(eager[-1], eager[-2])
    assert (graphed - eager).norm() / eager.norm() <= rounding(world, precision)


def test_each_shape_and_constant_has_its_own_graph_and_each_call_counts_once(world):
    total = torch.zeros((), device=world.device)

    def add(values, factor, negate):
        return total.add_(values["x"].sum() * factor * (-1 if negate else 1)).clone()

    graphed, expected = Graphed(add, world.device), 0.0
    for call in range(60):
        # Ten variants, of which the last two get no graph.
        size, negate, factor = 1 + call % 5, call % 2 == 0, float(call)
        expected += size * call * factor * (-1 if negate else 1)
        assert graphed({"x": torch.full((size,), call, device=world.device)}, factor, negate) == expected


@pytest.mark.parametrize(
    "wrong",
    [lambda x: x.sum().item(), lambda x: x[x > 0], lambda x: x.nonzero(), lambda x: x * torch.tensor([2.0])],
)
def test_the_tape_refuses_what_a_gpu_cannot_record(wrong):
    x = torch.ones(3)
    with pytest.raises(HostAccess):
        TapeRecorder(x.device).record(lambda: wrong(x))


@pytest.mark.gpu
def test_a_failed_recording_is_explained():
    """In a process of its own, since CUDA doesn't recover."""
    program = (
        "import torch; from paceline.device.cuda_graphs import Graphed; x = torch.ones(1, device='cuda:0'); "
        "read = Graphed(torch.Tensor.item, x.device); [read(x) for _ in range(9)]"
    )
    finished = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "UserError: --accelerator.cuda_graphs failed to record" in finished.stderr
