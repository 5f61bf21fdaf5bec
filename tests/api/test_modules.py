"""A plain module, on anyone's dataset."""

import os
import signal
import threading
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import paceline
from paceline import UserError
from paceline.config.parallel import ParallelismConfig
from paceline.data.sampler import EpochSampler
from paceline.distributed.world import join_world
from paceline.launch.supervisor import run_on_ranks
from tests.api.support import Net, Pairs, restless_net, settings
from tests.training.support import assert_identical, distance, loss_gap, metrics, series, update_gap, weights


def test_training_is_that_of_a_plain_torch_loop_and_the_module_keeps_its_weights(tmp_path):
    data, model, plain = Pairs(noise=0), Net(), Net()
    paceline.train(settings(tmp_path, batch_size=4), policy=model, dataset=data)

    optimizer, losses = torch.optim.SGD(plain.parameters(), lr=0.05, momentum=0.9), []
    for step in range(6):
        x = data.x[EpochSampler(len(data), 1000).take(8 * step, 8)]
        losses.append(plain(x, x[:, :2] * 2))
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
    assert series(tmp_path) == pytest.approx([loss.item() for loss in losses], rel=1e-5)
    assert distance(model.state_dict(), plain.state_dict()) < 1e-5
    assert distance(model.state_dict(), weights(tmp_path)) == 0

    finished = Net()
    paceline.train(settings(tmp_path, batch_size=4), policy=finished, dataset=data)
    assert distance(finished.state_dict(), weights(tmp_path)) == 0


class StopAt(paceline.Callback):
    def on_step(self, run):
        if run.step == 3:
            os.kill(os.getpid(), signal.SIGTERM)


def test_a_resume_is_bit_for_bit_with_any_number_of_workers(tmp_path):
    paceline.train(settings(tmp_path / "whole"), policy=restless_net(), dataset=Pairs())
    config = settings(tmp_path / "resumed", num_workers=2)
    with pytest.raises(paceline.PacelineError, match="Stopped by SIGTERM after step 3"):
        paceline.train(config, policy=restless_net(), dataset=Pairs(), callbacks=[StopAt()])
    paceline.train(config, policy=restless_net(), dataset=Pairs())
    assert_identical(tmp_path / "resumed", tmp_path / "whole")
    with pytest.raises(UserError, match="the data's content is not what it was"):
        paceline.train(config, policy=restless_net(), dataset=Pairs(noise=0.2))


def test_an_items_augmentation_differs_between_epochs(tmp_path):
    seen = []
    model = Net()
    model.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].sum().item()))
    paceline.train(settings(tmp_path, steps=3, global_batch_size=1), policy=model, dataset=Pairs(size=1))
    assert len(set(seen)) == 3


def _on_two_ranks(folder):
    with join_world("cpu"):
        for name, shards in (("ddp", 1), ("fsdp", 2)):
            model, config = Net(), settings(folder / name, parallelism=ParallelismConfig(dp_shard=shards))
            paceline.train(config, policy=model, dataset=Pairs(), held_out=Pairs(size=11))
            assert type(model) is Net
            assert distance(model.state_dict(), weights(folder / name)) == 0
        for name, steps in (("whole", 6), ("resumed", 3), ("resumed", 6)):
            paceline.train(settings(folder / name, steps=steps), policy=restless_net(), dataset=Pairs())
        with pytest.raises(UserError, match="The ranks were given different datasets"):
            paceline.train(settings(folder / "x"), policy=Net(), dataset=Pairs(noise=int(os.environ["RANK"])))


@pytest.mark.slow
def test_two_ranks_train_and_resume_as_one_does(tmp_path):
    alone = paceline.train(
        settings(tmp_path / "alone"), policy=Net(), dataset=Pairs(), held_out=Pairs(size=11)
    )
    run_on_ranks(partial(_on_two_ranks, tmp_path), 2)
    for name in ("ddp", "fsdp"):
        assert loss_gap(tmp_path / name, alone) < 1e-5
        assert update_gap(tmp_path / name, alone, Net().state_dict()) < 1e-4
        assert metrics(tmp_path / name)[-1]["val/loss"] == pytest.approx(
            metrics(alone)[-1]["val/loss"], rel=1e-5
        )
    assert_identical(tmp_path / "resumed", tmp_path / "whole")


class ByName(Net):
    def forward(self, y, x):
        return {"loss": super().forward(x, y), "size": len(x), "logits": x}


class WholeDict(Net):
    def forward(self, batch):
        assert batch["text"][0] == "hello"
        return super().forward(batch["x"], batch["more"]["y"]), {"size": torch.tensor(len(batch["x"]))}


class WholeTuple(Net):
    def forward(self, pair, reduction="mean"):
        return super().forward(*pair)[None], {"size": len(pair[0])}


@pytest.mark.parametrize(
    ("model", "item"),
    [
        (ByName, lambda x, y: {"x": x, "y": y.numpy(), "index": 7}),
        (WholeDict, lambda x, y: {"x": x, "more": {"y": y}, "text": "hello"}),
        (WholeTuple, lambda x, y: (x, y)),
    ],
)
def test_any_shape_of_item_and_result_gives_the_same_run(tmp_path, model, item):
    pairs = [*Pairs(noise=0)]
    config = partial(settings, dataset=paceline.DatasetConfig(eval_split=0.2))
    paceline.train(config(tmp_path / "plain"), policy=Net(), dataset=pairs)
    paceline.train(config(tmp_path / "other"), policy=model(), dataset=[item(*pair) for pair in pairs])
    assert series(tmp_path / "other") == series(tmp_path / "plain")
    last = metrics(tmp_path / "other")[-1]
    assert (last["size"], last["val/size"], last["epochs"]) == (8, 4, 3)


def test_validation_is_the_held_out_loss_and_chooses_the_best_checkpoint(tmp_path):
    model, held_out = Net(nn.Dropout(0.5)), TensorDataset(torch.rand(11, 4), torch.rand(11, 2))
    paceline.train(settings(tmp_path), policy=model, dataset=Pairs(), held_out=held_out)
    assert metrics(tmp_path)[-1]["val/loss"] == pytest.approx(model.eval()(*held_out[:]).item(), rel=1e-5)
    assert (tmp_path / "checkpoints/best").resolve().name == "000006"


def test_precision_applies_and_the_module_comes_back_plain(tmp_path):
    seen, model, config = set(), Net(), settings(tmp_path)
    model.last.register_forward_hook(lambda *call: seen.add(call[2].dtype))
    config.accelerator.mixed_precision = "bf16"
    config.accelerator.activation_checkpointing.mode = "full"
    config.optimizer.freeze = ["first"]
    paceline.train(config, policy=model, dataset=Pairs())
    assert seen == {torch.bfloat16}
    assert "forward" not in vars(model.last)
    assert torch.equal(model.first.weight, Net().first.weight)
    assert not torch.equal(model.last.weight, Net().last.weight)


def test_callbacks_see_each_step_score_and_whole_checkpoint(tmp_path):
    events, model = [], Net()

    class Record(paceline.Callback):
        def on_step(self, run):
            assert (run.policy, run.steps, run.rank, run.folder) == (model, 4, 0, tmp_path)
            run.policy.gain.data.fill_(run.step)

        def on_validation(self, run, scores):
            events.append(("validation", run.step, scores["val/loss"]))

        def on_log(self, run, metrics):
            events.append(("log", run.step, metrics["loss"]))

        def on_save(self, run, checkpoint):
            events.append(("save", run.step, weights(tmp_path, checkpoint.name)["gain"].item()))

    config = settings(tmp_path, steps=4, save_freq=2, log_freq=3, keep_last=1)
    paceline.train(config, policy=model, dataset=Pairs(), held_out=Pairs(), callbacks=[Record()])
    rows = metrics(tmp_path)
    assert sorted(events) == [
        *(("log", row["step"], row["loss"]) for row in rows),
        ("save", 2, 2.0),
        ("save", 4, 4.0),
        *(("validation", row["step"], row["val/loss"]) for row in rows if row["step"] != 3),
    ]


class Detached(Net):
    def forward(self, x, y):
        return super().forward(x, y).detach()


class Summed(paceline.Policy):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def loss_draws(self):
        return {"noise": paceline.Draw("normal", (4,))}

    def forward(self, batch, draws):
        x, y = batch
        return {"loss": self.net(x + draws["noise"], y) * len(x)}


class Averaged(Summed):
    def forward(self, batch, draws):
        return self.net(*batch)


def test_a_policy_without_a_config_gets_its_draws_in_any_split(tmp_path):
    for size in (8, 2):
        paceline.train(settings(tmp_path / f"{size}", batch_size=size), policy=Summed(Net()), dataset=Pairs())
    assert loss_gap(tmp_path / "2", tmp_path / "8") < 1e-5


def _locked():
    data = Pairs()
    data.lock = threading.Lock()
    return data


@pytest.mark.parametrize(
    ("arguments", "changes", "message"),
    [
        ({"policy": None}, {}, "There is no policy to train"),
        ({"policy": Net}, {}, "takes an instance of nn.Module"),
        ({"policy": paceline.ACTConfig()}, {}, "A PolicyConfig goes into the config"),
        ({}, {"policy": paceline.ACTConfig()}, "ACTConfig builds its own model"),
        ({"policy": nn.Linear(4, 2), "dataset": Pairs().x}, {}, r"returns the shape \(8, 2\)"),
        (
            {"policy": nn.Sequential(nn.Linear(4, 2))},
            {},
            "Sequential.forward doesn't fit",
        ),
        (
            {"dataset": [{"x": torch.ones(4), "target": torch.ones(2)}]},
            {},
            "missing a required argument: 'y'",
        ),
        ({"policy": Averaged(Net())}, {}, "For a mean loss, subclass nn.Module"),
        ({"policy": Detached()}, {}, "depends on no trainable parameter"),
        ({"policy": nn.LazyLinear(2)}, {}, "is lazy"),
        ({"policy": nn.ReLU()}, {}, "nothing would train"),
        ({"dataset": DataLoader(Pairs())}, {}, "Pass the Dataset behind a DataLoader"),
        ({"dataset": "data/robot"}, {}, "goes into config.dataset.root"),
        ({"dataset": []}, {}, "has no items"),
        ({"dataset": [torch.ones(n + 1) for n in range(9)]}, {}, "can't be stacked into a batch"),
        ({"dataset": [torch.ones(1, device="meta")] * 9}, {}, "aren't on the CPU"),
        ({"dataset": None, "held_out": Pairs()}, {}, "held_out= goes with dataset="),
        ({"dataset": _locked()}, {"nproc": 2}, "must copy the policy, the data and the callbacks"),
        ({"callbacks": [print]}, {}, "is no callback"),
        ({}, {"dataset": paceline.DatasetConfig(episodes=[0])}, "config.dataset.episodes doesn't apply"),
        ({}, {"env": paceline.EnvConfig(type="demo")}, "This policy can't act"),
        ({}, {"nproc": 2, "save_checkpoint": False}, "the weights come back in a checkpoint"),
        ({"policy": None}, {"policy": paceline.ACTConfig()}, 'needs items that are dicts with "action"'),
    ],
)
def test_what_cannot_work_is_refused(tmp_path, arguments, changes, message):
    with pytest.raises(UserError, match=message):
        paceline.train(settings(tmp_path, **changes), **{"policy": Net(), "dataset": Pairs()} | arguments)
    assert not metrics(tmp_path)


def test_a_modules_checkpoint_says_what_it_needs(tmp_path):
    paceline.train(settings(tmp_path, steps=1), policy=Net(), dataset=Pairs())
    with pytest.raises(UserError, match="only your code can build"):
        paceline.load_policy(tmp_path)
    with pytest.raises(UserError, match=r"can't act.*model.safetensors"):
        paceline.load_policy(tmp_path, policy=Net())


def test_a_dry_run_checks_a_module_and_writes_nothing(tmp_path, capsys):
    paceline.train(settings(tmp_path / "run", dry_run=True), policy=Net(), dataset=Pairs())
    assert "Net (new), 59 parameters" in capsys.readouterr().out
    assert not (tmp_path / "run").exists()
