"""A VLA's checkpoint needs no other folder, however its files are laid out."""

import json
import shutil

import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import load_file, save_file

from paceline.compat.formats import with_tokenizer
from paceline.compat.pretrained import read_pretrained
from paceline.compat.upload import upload_policy
from paceline.config.train import TrainConfig
from paceline.errors import UserError
from paceline.policies.flow.pretrained import read_config
from tests.mock_hub import serve_hub
from tests.policies.vla.runs import load, outputs_of, write_base
from tests.policies.vla.tiny import VLAS, tiny_config, write_vlm


def assert_same_outputs(path, expected):
    torch.testing.assert_close(outputs_of(*load(path)), expected, rtol=0, atol=0)


def write_orphan(tmp_path, kind, **changes):
    """A checkpoint whose VLM's folder is gone, and what it computed before that."""
    vlm = write_vlm(tmp_path / "vlm")
    base = write_base(tmp_path / "base", kind, vlm, **changes)
    policy, processor = load(base)
    from_the_folder = tiny_config(kind, vlm, **changes).build_processor(processor.stats)
    expected = outputs_of(policy, from_the_folder)
    shutil.rmtree(vlm)
    read_config.cache_clear()
    return base, expected


def shard(folder):
    weights = load_file(folder / "model.safetensors")
    places = {name: f"model-0000{1 + index % 2}-of-00002.safetensors" for index, name in enumerate(weights)}
    for file in set(places.values()):
        save_file({name: weights[name] for name in places if places[name] == file}, folder / file)
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))


@pytest.mark.parametrize("kind", VLAS)
def test_a_checkpoint_acts_alike_without_its_vlms_folder(tmp_path, kind):
    changes = {"add_image_special_tokens": True} if kind == "smolvla" else {}
    base, expected = write_orphan(tmp_path, kind, **changes)
    assert_same_outputs(base, expected)
    (base / "tokenizer/tokenizer.json").write_text("{")
    with pytest.raises(UserError, match="tokenizer/ is damaged"):
        load(base)
    shutil.rmtree(base / "tokenizer")
    with pytest.raises(UserError, match="tokenizer is missing"):
        load(base)


def test_the_tokenizer_and_shards_pass_through_the_hub(tmp_path, monkeypatch):
    base, expected = write_orphan(tmp_path, "smolvla")
    shard(base)
    assert_same_outputs(base, expected)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    with serve_hub(tmp_path / "home"):
        upload_policy(base, TrainConfig(tiny_config("smolvla", "gone", repo_id="me/vla")))
        assert_same_outputs("me/vla", expected)
    (base / "model-00002-of-00002.safetensors").unlink()
    with pytest.raises(UserError, match=r"00002-of-00002\.safetensors is missing"):
        load(base)


def test_a_tokenizer_that_the_user_names_replaces_the_carried_one(tmp_path, vlm):
    saved = read_pretrained(write_base(tmp_path / "base", "pi0", vlm))
    assert with_tokenizer(saved, tiny_config("pi0", vlm)).tokenizer_files
    assert with_tokenizer(saved, tiny_config("pi0", "me/other")).tokenizer_files is None


def test_what_pi05_lacks_is_refused_in_its_file_and_idle_fields_are_not(tmp_path, vlm):
    file = write_base(tmp_path, "pi05", vlm) / "config.json"
    switches = {"use_visual_memory": True, "use_proprioceptive_memory": True, "rtc_training_max_delay": 2}
    idle = dict.fromkeys(switches, 0) | {
        "memory_frames": 6,
        "optimizer_fused": True,
        "trust_remote_code": True,
    }
    fields = json.loads(file.read_text()) | idle
    file.write_text(json.dumps(fields))
    assert read_pretrained(tmp_path).config.tokenizer_name == fields["text_tokenizer_name"] == str(vlm)
    for name, value in switches.items():
        file.write_text(json.dumps(fields | {name: value}))
        with pytest.raises(UserError, match=f"has {name}, which Paceline lacks"):
            read_pretrained(tmp_path)


def test_a_name_may_pin_a_revision(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    with serve_hub(tmp_path / "home") as hub:
        hub.publish("me/pinned", write_vlm(tmp_path / "old", width=16), revisions=("v1",))
        hub.publish("me/pinned", write_vlm(tmp_path / "new", width=32))
        for name, width in (("me/pinned@v1", 16), ("me/pinned", 32)):
            assert tiny_config("smolvla", name).build().state_proj.out_features == width
