"""What the manual's reader is assumed to have: datasets, earlier runs, and a Hub that serves the names it cites."""

import re
from pathlib import Path

from tests.data.synthetic import make_dataset
from tests.policies.vla.runs import write_base
from tests.policies.vla.tiny import features, write_vlm

TOP = "observation.images.top"
HUB_DATASETS = {
    "me/lab": {"cameras": ("observation.images.cam",)},
    "lerobot/svla_so100_sorting": {},
    "lerobot/pusht": {"cameras": ("observation.image",), "size": (96, 96), "state_dim": 2, "action_dim": 2},
    "lerobot/aloha_sim_transfer_cube_human": {
        "lengths": (3, 3),
        "size": (480, 640),
        "state_dim": 14,
        "action_dim": 14,
    },
}
HUB_POLICIES = {"lerobot/smolvla_base": "smolvla", "lerobot/pi0_base": "pi0"}
EARLIER_RUNS = {
    "outputs/act": "--dataset.root=my_dataset --policy.type=act",
    "outputs/diffusion": "--dataset.root=my_dataset --policy.type=diffusion",
    "outputs/pusht": "--dataset.repo_id=lerobot/pusht --policy.type=diffusion --env.type=pusht",
    "outputs/pusht_act": "--dataset.repo_id=lerobot/pusht --policy.type=act",
}


class Workspace:
    """The working folder. Each thing is made when a command first names it."""

    def __init__(self, hub, home, execute):
        self._hub, self._home, self._execute = hub, home, execute

    def provide_for(self, words):
        inputs = re.sub(r"--output_dir=\S+", "", " ".join(words))
        for name in ("my_dataset", "more_data", "kitchen"):
            if name in inputs and not Path(name).exists():
                make_dataset(Path(name), seed=len(name))
        for name, content in HUB_DATASETS.items():
            if name in inputs and not (self._home / name).exists():
                data = make_dataset(self._home / name, **content)
                self._hub.publish(name, data, repo_type="dataset", revisions=("main", "v3.0"))
        for name, kind in HUB_POLICIES.items():
            if name in inputs and not (self._home / name).exists():
                vlm, sizes = write_vlm(self._home / f"{kind}_vlm"), features({TOP: (3, 32, 32)})
                self._hub.publish(name, write_base(self._home / name, kind, vlm, **sizes))
        for name, flags in EARLIER_RUNS.items():
            if name in inputs and not Path(name).exists():
                earlier = ["paceline", "train", *flags.split(), f"--output_dir={name}"]
                self.provide_for(earlier)
                self._execute(earlier)
