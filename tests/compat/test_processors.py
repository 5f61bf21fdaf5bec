"""LeRobot applies a checkpoint's saved steps, whatever its config.json says."""

from paceline.compat.pretrained import read_pretrained
from tests.data.support import edit_json
from tests.policies.vla.runs import write_base
from tests.policies.vla.tiny import write_vlm


def test_a_fine_tune_that_kept_its_bases_steps(tmp_path):
    vlm = write_vlm(tmp_path / "vlm")
    base = write_base(tmp_path / "base", "pi0", vlm, use_relative_actions=True, tokenizer_max_length=9)
    with edit_json(base / "config.json") as fields:
        fields.update(use_relative_actions=False, tokenizer_max_length=30)
    config = read_pretrained(base).config
    assert (config.use_relative_actions, config.tokenizer_max_length) == (True, 9)
