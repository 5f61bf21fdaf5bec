"""The held-out episodes are named, chosen by the user if they like, and stay the same for a whole run."""

import json
import shutil

import pytest

from paceline.errors import UserError
from tests.data.synthetic import make_episodes
from tests.training.robots import record
from tests.training.support import flags, metrics, run

EPISODES = make_episodes(cameras=(), env_state=True, action_dim=4, lengths=(10, 11, 12, 13, 14))


def rerecord(data, numbers):
    shutil.rmtree(data, ignore_errors=True)
    return record(data, episodes=[EPISODES[number] for number in numbers])


def split_of(folder):
    """The frames that the last step trained on and validated on, which tell the episodes by their lengths."""
    last = metrics(folder)[-1]
    validated = json.loads((folder / f"validation/step_{last['step']:06d}.json").read_text())["n_samples"]
    return round(last["samples"] / last["epochs"]), validated


@pytest.mark.parametrize(("later", "trained", "named"), [((0, 1, 2, 3, 4), 47, 3), ((1, 2, 3, 4), 37, 2)])
def test_they_stay_when_episodes_are_added_or_renumbered(tmp_path, later, trained, named):
    data = rerecord(tmp_path / "data", range(4))
    folder = run(arguments := flags(data, tmp_path / "run", "--steps=2", "--dataset.eval_split=0.1"))
    assert split_of(folder) == (33, 13)
    rerecord(data, later)
    run([*arguments, "--steps=4", "--allow_changes=true"])
    assert split_of(folder) == (trained, 13)
    run([*arguments, "--steps=5"])
    assert split_of(folder) == (trained, 13)
    assert f"1 held out ({named})" in (folder / "logs/rank0.log").read_text().rpartition("data  ")[2]


def test_the_user_chooses_them_also_at_a_resume(tmp_path):
    arguments = flags(rerecord(tmp_path / "data", range(5)), tmp_path / "run", "--steps=2")
    folder = run([*arguments, "--dataset.eval_episodes=[0,2]"])
    assert split_of(folder) == (38, 22)
    run([*arguments, "--dataset.eval_episodes=[1]", "--steps=4", "--allow_changes=true"])
    assert split_of(folder) == (49, 11)


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        (["--dataset.eval_episodes=[7]"], "names 7, not among the episodes in use"),
        (["--dataset.eval_episodes=[1]", "--dataset.exclude_episodes=[1]"], "Choose from: 0, 2"),
        (["--dataset.eval_episodes=[0,1,2]"], "holds out every episode"),
        (["--dataset.eval_episodes=[1]", "--dataset.eval_split=0.2"], "Leave one out"),
    ],
)
def test_a_wrong_choice_is_refused(tmp_path, extra, message):
    with pytest.raises(UserError, match=message):
        run(flags(rerecord(tmp_path / "data", range(3)), tmp_path / "run", *extra))
