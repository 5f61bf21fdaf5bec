"""Downloads and uploads, with the real client and a Hub on loopback."""

import pytest
import yaml

from paceline.cli.flags import parse_train
from paceline.compat.pretrained import read_pretrained
from paceline.compat.upload import check_upload, model_card, upload_policy
from paceline.config.train import TrainConfig
from paceline.errors import PacelineError, UserError
from paceline.training.run import train
from tests.compat.test_pretrained import assert_equal, load, save
from tests.data.synthetic import make_dataset
from tests.mock_hub import serve_hub
from tests.policies.tiny import make_config


@pytest.fixture
def hub(tmp_path):
    with serve_hub(tmp_path / "home") as hub:
        yield hub


def test_download_by_revision_and_then_offline(hub, tmp_path, monkeypatch):
    old, new = save(tmp_path / "old"), save(tmp_path / "new")
    save(tmp_path / "new/checkpoints/000001")
    hub.publish("me/policy", tmp_path / "old", revisions=("v1",))
    hub.publish("me/policy", tmp_path / "new")
    assert_equal(read_pretrained("me/policy", "v1").weights(old), old.state_dict())
    pretrained = read_pretrained("me/policy")
    assert {path.suffix for path in pretrained.folder.iterdir()} == {".json"}
    hub.publish("me/policy", tmp_path / "old")  # main moves on before the weights are read
    assert_equal(pretrained.weights(new), new.state_dict())
    assert not (pretrained.folder / "checkpoints").exists()
    with pytest.raises(UserError, match="me/typo is no folder here"):
        read_pretrained("me/typo")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert_equal(load("me/policy"), new.state_dict())


def test_fine_tune_from_the_hub_and_upload_after_a_failure(hub, tmp_path):
    save(tmp_path / "base")
    hub.publish("me/base", tmp_path / "base")
    root = make_dataset(tmp_path / "data", cameras=(), env_state=True)
    flags = [
        f"--dataset.root={root}",
        f"--output_dir={tmp_path / 'run'}",
        "--steps=2",
        "--policy.path=me/base",
    ]
    flags += ["--finetune.restart_resized=true", "--policy.push_to_hub=true", "--policy.repo_id=me/tuned"]
    hub.fail = "/commit/"
    with pytest.raises(PacelineError, match=r"(?s)upload to me/tuned failed.*is safe in"):
        train(parse_train(flags))
    trained = load(tmp_path / "run")

    hub.fail = None
    train(parse_train(flags))
    assert_equal(load("me/tuned"), trained)
    assert "base_model: me/base" in hub.files("me/tuned")["README.md"].decode()


def test_an_upload_that_cannot_work_is_refused_at_once(hub, monkeypatch):
    def check(save_checkpoint=True, **fields):
        check_upload(
            TrainConfig(make_config("act", push_to_hub=True, **fields), save_checkpoint=save_checkpoint)
        )

    for repo_id in (None, "a b/c"):
        with pytest.raises(UserError, match="repo_id=owner/name"):
            check(repo_id=repo_id)
    with pytest.raises(UserError, match="save_checkpoint"):
        check(repo_id="me/p", save_checkpoint=False)
    monkeypatch.setattr("huggingface_hub.get_token", lambda: None)
    with pytest.raises(UserError, match="hf auth login"):
        check(repo_id="me/p")
    assert not hub.requests


def test_a_private_policy_stays_out_of_a_public_repository(hub, tmp_path):
    save(tmp_path / "old")
    save(tmp_path / "secret")
    hub.publish("me/public", tmp_path / "old")
    before = hub.files("me/public")
    with pytest.raises(PacelineError, match="It is public"):
        upload_policy(tmp_path / "secret", TrainConfig(make_config("act", repo_id="me/public", private=True)))
    assert hub.files("me/public") == before
    upload_policy(tmp_path / "secret", TrainConfig(make_config("act", repo_id="me/new", private=True)))
    assert "model.safetensors" in hub.files("me/new")


def test_text_in_the_model_card_stays_text():
    tag = "a: b\nlicense: other"
    config = TrainConfig(make_config("act", repo_id="me/p", license="mit", tags=[tag]))
    _, header, body = model_card(config, ["<b>one\n# two"]).split("---\n")
    assert yaml.safe_load(header)["license"] == "mit" and tag in yaml.safe_load(header)["tags"]
    assert "\n\n    <b>one\n    # two\n" in body
