"""A trial's comparison passes what only rounds otherwise, and nothing else. These trials run in this process."""

import functools
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest

from benchmarks.gpu.tape import TapeRecorder
from paceline.cli.flags import parse_train
from paceline.inference.predictor import PolicyPredictor
from paceline.training.setup.user_inputs import UserInputs
from paceline.training.speedups.agreement import Reading, compare
from paceline.training.speedups.isolation import Disagreement
from paceline.training.speedups.rehearsal import rehearse
from paceline.training.speedups.trial import Trial
from paceline.training.speedups.variants import PLAIN, VARIANTS
from tests.training.speedups.support import PATCHES, Faulty, Taped
from tests.training.support import flags, narrow_resnet

DROPOUT, BF16 = "--policy.dropout=0.1", "--accelerator.mixed_precision=bf16"


@functools.cache
def evidence(data, variant, *extra, kind="act"):
    config = parse_train(flags(data, "unused", "--num_workers=0", *extra, kind=kind))
    with PATCHES, narrow_resnet(), mock.patch("paceline.training.speedups.rehearsal._ROUND_S", 1e-9):
        return rehearse(Trial(config, UserInputs(), Path("unused"), None, variant, 5))[1]


def fault_of(data, variant, *extra, **options):
    return compare(evidence(data, PLAIN, *extra, **options), evidence(data, variant, *extra, **options))[0]


@pytest.mark.parametrize(
    ("fault", "extra", "found"),
    [
        (1.0001, (), None),
        (1.01, (), "gradients differ by 1.00%"),
        ("one gradient", (), "gradient"),
        ("nan", (), "aren't finite"),
        ("stale batch", (), "its loss is"),
        ("no update", (), "its "),
        ("same masks", (), "the same random numbers"),
        (1.005, (BF16,), None),
        (1.4, (BF16,), "gradients differ"),
    ],
)
def test_a_fault_is_found_and_rounding_is_not(vectors, fault, extra, found):
    said = fault_of(vectors, Faulty("faulty", fault=fault), DROPOUT, *extra)
    assert said is None if found is None else found in said


def test_a_small_gradient_and_a_small_update_count_too(vectors):
    plain = evidence(vectors, PLAIN, DROPOUT)
    norms = {name: values[-1] for name, values in plain.before.gradients.items()}
    total = sum(norm**2 for norm in norms.values()) ** 0.5
    small = next(name for name in norms if 1e-5 < norms[name] / total < 5e-4)
    before = Reading(plain.before.loss, plain.before.gradients | {small: 0 * plain.before.gradients[small]})
    assert compare(plain, replace(plain, before=before))[0] == f"the gradient of {small} is wrong"
    halved = {name: values / 2 for name, values in plain.update.items()}
    assert compare(plain, replace(plain, update=halved))[0] == "its update differs by 50%"


def test_another_precision_is_judged_by_the_coarser_one(vectors):
    fault, difference = compare(evidence(vectors, PLAIN, DROPOUT), evidence(vectors, PLAIN, DROPOUT, BF16))
    assert fault is None and 1e-3 < difference < 0.3


def test_replays_are_what_is_compared(vectors):
    assert fault_of(vectors, Taped("graphs"), DROPOUT) is None
    record = TapeRecorder.record
    with mock.patch.object(TapeRecorder, "record", lambda *arguments: (lambda: None, record(*arguments)[1])):
        assert "its loss is 0" in fault_of(vectors, Taped("graphs that do nothing"), DROPOUT)


def test_a_run_that_scores_has_its_graphed_predictions_checked(vectors):
    actions = PolicyPredictor.actions

    def skewed(predictor, *arguments):
        return actions(predictor, *arguments) * (1.01 if predictor.graphs else 1)

    assert evidence(vectors, Taped("graphs"), "--dataset.eval_split=0.3").is_finite
    with (
        mock.patch.object(PolicyPredictor, "actions", skewed),
        pytest.raises(Disagreement, match="predictions"),
    ):
        evidence(vectors, Taped("skewed"), "--dataset.eval_split=0.3")


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["no", "bf16", "fp16"])
def test_graphs_agree_with_cameras_augmentation_and_accumulation(two_cameras, precision):
    extra = [f"--accelerator.mixed_precision={precision}", "--dataset.image_transforms.enable=true"]
    extra += ["--gradient_accumulation_steps=2", "--batch_size=2", "--ema.enable=true"]
    assert fault_of(two_cameras, Taped("graphs"), *extra, kind="diffusion") is None


@pytest.mark.slow
@pytest.mark.parametrize("extra", [(), (BF16,)])
def test_inductor_agrees_though_it_rounds_and_drops_out_otherwise(vectors, extra):
    plain, compiled = (evidence(vectors, each, DROPOUT, *extra) for each in (PLAIN, VARIANTS[-1]))
    fault, difference = compare(plain, compiled)
    assert fault is None and difference > 0
    assert (plain.random != compiled.random).all()
