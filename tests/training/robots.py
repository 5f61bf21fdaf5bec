"""One robot's demonstrations, recorded in several ways, and policies that were trained on them."""

import json

import numpy as np

from paceline.features import ACTION, STATE
from tests.data.support import lossless
from tests.data.synthetic import make_episodes, write_dataset

TOP, WRIST = "observation.images.top", "observation.images.wrist"
JOINTS = ["pan", "lift", "roll", "grip"]
SHUFFLE = [2, 0, 3, 1]  # not its own inverse
EPISODES = make_episodes(cameras=(TOP, WRIST), size=(48, 64), state_dim=4, action_dim=4, lengths=(8, 7, 9, 6))
RESIZE = "--dataset.image_size=[24,32]"


def as_flag(name, value):
    return f"--{name}={json.dumps(value)}"


def shuffled(episode):
    return episode | {key: episode[key][:, SHUFFLE] for key in (STATE, ACTION)}


def renamed(names):
    return lambda episode: {names.get(key, key): value for key, value in episode.items()}


def in_parts(episode):
    parts = {"state.arm": episode[STATE][:, :3], "state.grip": episode[STATE][:, 3:]}
    parts |= {"action.arm": episode[ACTION][:, :3], "action.grip": episode[ACTION][:, 3:]}
    return {key: value for key, value in episode.items() if key not in (STATE, ACTION)} | parts


JOIN = as_flag("dataset.concat_features", {STATE: ["state.*"], ACTION: ["action.*"]})


def record(root, form=dict, joints=JOINTS, fps=10, episodes=EPISODES):
    recorded = [form(episode) for episode in episodes]
    names = {key: joints for key in (STATE, ACTION) if joints and key in recorded[0]}
    return write_dataset(root, recorded, fps=fps, names=names, encoding=lossless())


def record_shuffled(root, **options):
    return record(root, shuffled, [JOINTS[place] for place in SHUFFLE], **options)


def first_frame(form=dict):
    """What the robot would observe."""
    episode = form(EPISODES[0])
    return {
        key: np.array(value[0]) for key, value in episode.items() if not key.startswith(("action", "task"))
    } | {"task": episode["task"]}


def fine_tuning(data, base, folder, *extra):
    common = ["--steps=2", "--log_freq=1", "--num_workers=0", "--policy.device=cpu"]
    return [f"--dataset.root={data}", f"--policy.path={base}", f"--output_dir={folder}", *common, *extra]
