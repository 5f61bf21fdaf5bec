import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from paceline.errors import UserError
from tests.data.synthetic import make_dataset
from tests.policies.vla.runs import BF16, flags, load, outputs_of
from tests.policies.vla.tiny import CAMERAS
from tests.training.support import ROOT, around_steps, assert_identical, metrics, run, series, weights
from tests.training.support import flags as act_flags

LORA = ("--peft.method_type=LORA", "--peft.r=2", "--peft.lora_alpha=6", "--optimizer.lr=1e-2")


def adapter(folder):
    path = folder / "checkpoints/last/pretrained_adapter"
    return json.loads((path / "adapter_config.json").read_text()), load_file(
        path / "adapter_model.safetensors"
    )


@pytest.mark.parametrize(
    ("kind", "extra", "layers"),
    [
        ("smolvla", [], 4 * 2 + 5),
        ("pi05", ["--peft.init_type=gaussian"], 3 * 2 + 4),
        ("pi0", ["--peft.target_modules=[fc1,o_proj]", "--peft.full_training_modules=[state_proj]"], 2 + 6),
    ],
)
def test_only_the_chosen_layers_change_and_the_merge_predicts_the_same(
    kind, extra, layers, data, bases, tmp_path
):
    trainers = []
    folder = run(
        flags(data, bases[kind], tmp_path / "run", *LORA, *extra), lambda: around_steps(trainers.append)
    )
    settings, tensors = adapter(folder)
    assert len(settings["target_modules"]) == layers
    assert settings["base_model_name_or_path"] == str(bases[kind])
    assert len(tensors) == 2 * layers + 2 * len(settings["modules_to_save"])

    base, tuned = load_file(bases[kind] / "model.safetensors"), weights(folder)
    changed = {
        name.rpartition(".")[0] for name in base if not torch.equal(base[name].float(), tuned[name].float())
    }
    chosen = {*settings["target_modules"], *settings["modules_to_save"]}
    assert changed == {name for name in chosen if "language_model.layers.2" not in name}  # the last is unread

    policy, processor = load(folder)
    torch.testing.assert_close(
        outputs_of(policy, processor), outputs_of(trainers[0].policy, processor), rtol=1e-4, atol=1e-4
    )
    from_adapter = load(folder / "checkpoints/last/pretrained_adapter")[0]
    torch.testing.assert_close(from_adapter.state_dict(), policy.state_dict())


def test_an_adapter_is_fine_tuned_from_its_base_or_refused_with_the_reason(data, bases, tmp_path):
    first = run(flags(data, bases["pi0"], tmp_path / "first", *LORA, "--steps=2"))
    path = shutil.copytree(first / "checkpoints/last/pretrained_adapter", tmp_path / "adapter")
    from_merged, from_adapter = (
        series(run(flags(data, base, tmp_path / f"after_{base.name}", *LORA, "--steps=2")))
        for base in (first, path)
    )
    assert from_adapter == pytest.approx(from_merged, rel=1e-5)
    settings = adapter(first)[0]
    for change, message in (
        ({"base_model_name_or_path": "/moved"}, "needs its base, /moved"),
        ({"base_model_name_or_path": str(path)}, "an adapter too"),
        ({"base_model_name_or_path": str(bases["smolvla"])}, "has the tensor"),
        ({"use_dora": True}, "use_dora"),
        ({"init_lora_weights": "pissa"}, "pissa"),
    ):
        (path / "adapter_config.json").write_text(json.dumps(settings | change))
        with pytest.raises(UserError, match=message):
            load(path)


def test_adapters_start_with_no_effect(data, bases, tmp_path):
    plain = run(flags(data, bases["smolvla"], tmp_path / "plain", "--steps=1"))
    adapted = run(
        flags(data, bases["smolvla"], tmp_path / "adapted", "--steps=1", "--peft.target_modules=all-linear")
    )
    assert series(adapted) == pytest.approx(series(plain), rel=1e-6)


@pytest.mark.parametrize("extra", [[], [BF16, "--ema.enable=true", "--dataset.eval_split=0.3"]])
def test_a_resume_is_bit_for_bit(extra, data, bases, tmp_path, capsys):
    if extra:  # validation needs a second episode of a task
        data = make_dataset(tmp_path / "data", lengths=(5, 4, 7), cameras=tuple(CAMERAS))

    def train(name, *more):
        return run(
            flags(data, bases["smolvla"], tmp_path / name, *LORA, "--scheduler.type=constant", *extra, *more)
        )

    whole = train("whole")
    train("parts", "--steps=3")
    parts = train("parts")
    assert "Resuming from step 3" in capsys.readouterr().out
    assert_identical(parts, whole)
    assert ("val/loss" in metrics(whole)[-1]) == bool(extra)
    with pytest.raises(UserError, match="can't change --peft"):
        train("parts", "--steps=9", "--peft.r=4", "--allow_changes=true")


def test_an_adapter_that_only_does_harm_hands_over_its_base(bases, tmp_path):
    data = make_dataset(tmp_path / "data", lengths=(5, 4, 7), cameras=tuple(CAMERAS))
    harmful = ("--optimizer.lr=3", "--scheduler.type=constant", "--dataset.eval_split=0.3", "--keep_last=1")
    for steps in (1, 2):
        folder = run(flags(data, bases["smolvla"], tmp_path / "run", *LORA, *harmful, f"--steps={steps}"))
    assert (folder / "checkpoints/best").resolve().name == "000000"
    best, base = weights(folder, "best"), load_file(bases["smolvla"] / "model.safetensors")
    assert all(torch.equal(best[name], base[name].to(best[name].dtype)) for name in base)


def test_a_run_of_the_first_release_resumes_as_it_did_then(tmp_path, monkeypatch, capsys):
    """The fixture is never regenerated. It names its data, its base and its VLM by relative paths."""
    fixture = shutil.copytree(ROOT / "tests/fixtures/lora_format_1", tmp_path / "fixture", symlinks=True)
    monkeypatch.chdir(fixture)
    expected, base = json.loads((fixture / "expected.json").read_text()), adapter(fixture / "run")[0]
    config = "run/checkpoints/last/pretrained_model/train_config.json"
    folder = run(["--resume=true", f"--config_path={config}", "--steps=8"])
    assert "Resuming from step 3," in capsys.readouterr().out
    assert series(folder) == pytest.approx(expected["losses"], rel=1e-4)
    for part, row in expected["merged"].items():
        assert weights(folder, part=part)["model.action_out_proj.weight"][0].tolist() == pytest.approx(
            row, abs=1e-5
        )
    settings, tensors = adapter(folder)
    assert settings == base
    assert {name: t.norm().item() for name, t in tensors.items()} == pytest.approx(
        expected["adapter"], rel=1e-4
    )


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--peft.method_type=MISS", "Use one of: LORA"),
        ("--peft.init_type=pissa", "Use one of: gaussian"),
        ("--peft.r=0", "out of range"),
        ("--peft.target_modules=[q_proj,query]", "'query' in --peft.target_modules matches no layer"),
        ("--peft.target_modules=q_proj", r"list of endings.*up_proj"),
        ("--peft.target_modules=(q", "no regular expression"),
        ("--peft.full_training_modules=[head]", "'head' in --peft.full_training_modules"),
        ("--peft.full_training_modules=[model]", "no layer to adapt"),
    ],
)
def test_bad_settings_are_refused(flag, message, data, bases, tmp_path):
    with pytest.raises(UserError, match=message):
        run(flags(data, bases["smolvla"], tmp_path / "run", flag))


def test_the_adapter_keeps_naming_its_base_when_that_run_goes_on(data, bases, tmp_path):
    def train(base, name, steps, *extra):
        return run(
            flags(data, base, tmp_path / name, f"--steps={steps}", "--scheduler.type=constant", *extra)
        )

    for steps in (1, 2):
        base = train(bases["smolvla"], "base", steps)
        settings, _ = adapter(train(base, "adapted", steps, "--peft.r=2"))
        assert settings["base_model_name_or_path"] == str(base / "checkpoints/000001/pretrained_model")


def test_restarted_tensors_are_not_frozen(data, bases, tmp_path):
    with pytest.raises(UserError, match="freeze the random tensors"):
        run(flags(data, bases["pi0"], tmp_path / "run", "--peft.r=2", "--finetune.restart_resized=true"))


def test_only_a_trained_vla_can_be_adapted(data, tmp_path):
    with pytest.raises(UserError, match=r"Name one with --policy\.path"):
        run(act_flags(data, tmp_path / "new", "--peft.r=2"))
    act = run(act_flags(data, tmp_path / "act", "--steps=1"))
    with pytest.raises(UserError, match=r"--peft is for smolvla, pi0 and pi05"):
        run(flags(data, act, tmp_path / "run", "--peft.r=2"))
