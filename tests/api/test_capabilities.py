"""A user's policy gets the fast paths that it declares, and no others."""

from dataclasses import dataclass
from functools import partial
from unittest import mock

import pytest
import torch

import paceline
from benchmarks.gpu.tape import TapeRecorder, graphs_on
from examples.flow_policy import FlowMLP, FlowMLPConfig
from paceline import Capabilities
from tests.api.support import settings
from tests.data.synthetic import make_dataset
from tests.training.support import assert_identical, series

FAST = Capabilities(static_step=True, seeded_by_draws=True, ordered_units=True, resident_frames=True)


class Seeing(FlowMLP):
    def velocity(self, batch, actions, time):
        return super().velocity(batch, actions, time) * batch[self.config.cameras[0]].mean()


@dataclass
class Undeclared(FlowMLPConfig):
    width: int = 16

    def windows(self):
        return paceline.Windows(super().windows().offsets | dict.fromkeys(self.cameras))

    def optimizer_preset(self):
        return paceline.OptimizerConfig(type="adamw", lr=2**-10)  # exact in float32

    def build(self):
        return Seeing(self)


@dataclass
class Declared(Undeclared):
    capabilities = FAST


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return make_dataset(tmp_path_factory.mktemp("capabilities") / "data")


def train(data, folder, policy, **accelerator):
    config = settings(folder, policy=policy, dataset=paceline.DatasetConfig(root=str(data)), steps=10)
    vars(config.accelerator).update(accelerator)
    return paceline.train(config)


def test_a_declared_static_step_is_replayed_with_the_same_result(data, tmp_path):
    taped = partial(graphs_on, torch.device("cpu"))
    with taped():
        eager = train(data, tmp_path / "eager", Declared())
    with (
        taped(),
        mock.patch.object(TapeRecorder, "record", autospec=True, side_effect=TapeRecorder.record) as record,
    ):
        graphed = train(data, tmp_path / "graphed", Declared(), cuda_graphs=True)
    assert record.call_count == 1
    assert min(series(graphed, "time/graph_s")) > 0
    assert_identical(graphed, eager)


def test_frames_stay_on_the_device_only_if_declared(data, tmp_path, capsys):
    host = train(data, tmp_path / "host", Undeclared(), resident_gb=1)
    assert "now stays on cpu" not in "".join(capsys.readouterr())
    resident = train(data, tmp_path / "resident", Declared(), resident_gb=1)
    assert "now stays on cpu" in "".join(capsys.readouterr())
    assert_identical(resident, host)


@pytest.mark.parametrize(("config", "fetches_ahead"), [(Declared, True), (Undeclared, False)])
def test_fsdp_fetches_ahead_only_if_the_order_is_declared(data, tmp_path, config, fetches_ahead):
    from torch.distributed.fsdp import FSDPModule

    run = settings(tmp_path, policy=config(), dataset=paceline.DatasetConfig(root=str(data)), steps=1)
    run.accelerator.fsdp.cpu_offload = True
    with mock.patch.object(FSDPModule, "set_modules_to_forward_prefetch") as prefetch:
        paceline.train(run)
    assert prefetch.call_count == 2 * fetches_ahead


def test_promises_pass_to_a_subclass_only_while_it_is_the_same_model():
    @dataclass
    class Narrower(Declared):
        width: int = 8

    @dataclass
    class Rebuilt(paceline.ACTConfig):
        def build(self):
            return FlowMLP(self)

    assert Narrower.capabilities == FAST
    assert Rebuilt.capabilities == Capabilities() != paceline.ACTConfig.capabilities


@pytest.mark.parametrize("module", ["paceline.policies.mine", "paceline.mine", "mine"])
def test_where_a_class_lives_does_not_make_it_built_in(module):
    own = type("Own", (paceline.PolicyConfig,), {"__module__": module})
    tuned = type("Tuned", (paceline.ACTConfig,), {"__module__": module})
    assert (own.type, own.builtin) == (f"{module}:Own", False)
    assert (tuned.type, tuned.capabilities) == ("act", paceline.ACTConfig.capabilities)
