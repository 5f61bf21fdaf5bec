"""What `paceline train` writes, in LeRobot's hands; and the schedules against LeRobot's."""

import pytest
import torch

from paceline.config.optimizer import SchedulerConfig
from paceline.engine.run import train
from paceline.engine.schedules import rate_factor
from tests.data.synthetic import make_dataset
from tests.engine.support import FSDP, flags

pytestmark = pytest.mark.oracle

DECAY = {"type": "cosine_decay_with_warmup", "num_warmup_steps": 9, "peak_lr": 1e-3, "decay_lr": 1e-4}


@pytest.mark.parametrize(
    "settings",
    [
        {"type": "diffuser", "name": "cosine", "num_warmup_steps": 5},
        {"type": "constant_with_warmup", "num_warmup_steps": 5},
        {"type": "cosine_annealing_with_warmup", "num_warmup_steps": 5},
        {"type": "vqbet", "num_warmup_steps": 5, "num_vqvae_training_steps": 7, "num_cycles": 1.5},
        DECAY | {"num_decay_steps": 30},
        DECAY | {"num_decay_steps": 100},
    ],
)
def test_schedule(settings):
    import draccus
    from lerobot.optim.schedulers import LRSchedulerConfig

    theirs = draccus.decode(LRSchedulerConfig, settings).build(torch.optim.SGD([torch.zeros(1)], 1e-3), 40)
    ours = [rate_factor(SchedulerConfig(**settings), step, 40, 1e-3) for step in range(40)]
    assert ours == pytest.approx([theirs.lr_lambdas[0](step) for step in range(40)])


def test_lerobot_runs_what_sharded_ranks_trained_on_video(tmp_path):
    from lerobot.configs.train import TrainPipelineConfig
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    from paceline.cli.flags import parse_train
    from paceline.compat.pretrained import read_pretrained
    from paceline.config.dataset import DatasetConfig
    from paceline.data.dataset import open_dataset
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
