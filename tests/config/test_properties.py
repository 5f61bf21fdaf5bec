"""A flag's properties stand on its field, and a stored config outlives the flags that are removed."""

import json
import shutil
from dataclasses import dataclass

import pytest

import paceline
from paceline.checkpoint.checksums import CHECKSUMS, checksum
from paceline.cli.flags import parse_train
from paceline.cli.main import main
from paceline.config.conventions import run_settings
from paceline.config.fields.properties import Retired, flag
from paceline.config.parallel import DdpConfig
from paceline.config.train import TrainConfig
from paceline.errors import UserError
from tests.training.support import ROOT, run, series

FIXTURE = ROOT / "tests/fixtures/format_2"


@dataclass
class Narrow(paceline.ACTConfig):
    n_heads: int = 2
    width: int = 3


@dataclass
class Own(paceline.PolicyConfig):
    n_heads: int = 2
    compile_head: bool = False


def test_another_default_keeps_the_properties_and_a_new_flag_is_guarded():
    known = run_settings(TrainConfig, Narrow)
    assert known["policy.n_heads"].reinterprets_weights
    assert known["policy.device"].may_change and not known["policy.width"].may_change
    with pytest.raises(UserError, match=r"--policy.n_heads=0 is out of range"):
        Narrow(n_heads=0)


def test_a_plain_field_means_what_its_name_does_but_takes_no_range():
    known = run_settings(TrainConfig, Own)
    assert known["policy.n_heads"].reinterprets_weights and known["policy.n_heads"].default == 2
    assert known["policy.compile_head"].may_change
    assert Own(n_heads=0).n_heads == 0


def test_a_misspelt_property_is_refused():
    with pytest.raises(TypeError, match="may_chnage"):
        flag(1, may_chnage=True)


@pytest.fixture
def stored(tmp_path):
    """A run whose release had a setting more at the top, in a section and in the policy."""
    folder = shutil.copytree(FIXTURE / "run", tmp_path / "run", symlinks=True)
    checkpoint = folder / "checkpoints/000003"

    def edit(path, change):
        content = json.loads(path.read_text())
        change(content)
        path.write_text(json.dumps(content))

    def add(config):
        config["pinning"] = {"enable": True}
        config["accelerator"]["ddp"]["buckets"] = 4
        config["policy"]["fused_norm"] = True

    for path in (folder / "config.json", *checkpoint.glob("*/paceline_config.json")):
        edit(path, add)
    for path in checkpoint.glob("*/config.json"):
        edit(path, lambda policy: policy.update(fused_norm=True))
    edit(checkpoint / "training_state/state.json", lambda state: add(state["config"]))
    edit(
        checkpoint / CHECKSUMS,
        lambda sums: sums["sha256"].update({name: checksum(checkpoint / name) for name in sums["sha256"]}),
    )
    return folder


@pytest.fixture
def retirement(monkeypatch):
    for owner, name in ((TrainConfig, "pinning"), (DdpConfig, "buckets"), (paceline.ACTConfig, "fused_norm")):
        monkeypatch.setattr(owner, name, Retired("it is chosen for you"), raising=False)


@pytest.mark.parametrize("file", ["config.json", "checkpoints/last/pretrained_model/paceline_config.json"])
def test_a_run_with_retired_settings_resumes(file, stored, retirement):
    run(
        ["--resume=true", f"--config_path={stored / file}", f"--dataset.root={FIXTURE / 'data'}", "--steps=8"]
    )
    assert "Resuming from step 3," in (stored / "logs/rank0.log").read_text()
    assert series(stored) == pytest.approx(
        json.loads((FIXTURE / "expected.json").read_text())["losses"], rel=1e-4
    )
    assert "pinning" not in json.loads((stored / "config.json").read_text())


def test_a_policy_with_a_retired_setting_opens(stored, retirement):
    assert paceline.load_config(stored).chunk_size == paceline.load_config(FIXTURE / "run").chunk_size


def test_a_retired_flag_that_is_typed_is_said_to_have_no_effect(retirement, capsys):
    parse_train(["--policy.type=act", "--accelerator.ddp.buckets=2"])
    assert "--accelerator.ddp.buckets has no effect: it is chosen for you." in "".join(capsys.readouterr())


def test_a_newer_releases_settings_are_refused(stored, capsys):
    with pytest.raises(UserError, match="fused_norm is not a setting"):
        paceline.load_config(stored)
    with pytest.raises(UserError, match=r"--pinning.enable \(in .*\) is not a flag"):
        parse_train([f"--config_path={stored}"])
    shutil.copy(FIXTURE / "run/config.json", stored)  # leaves the checkpoint to be found out
    with pytest.raises(SystemExit, match="2"):
        main(["train", f"--config_path={stored / 'config.json'}", f"--dataset.root={FIXTURE / 'data'}"])
    assert "written by a newer Paceline" in capsys.readouterr().err
