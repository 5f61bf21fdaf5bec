"""Loss and open-loop action error on held-out samples, as sums that any split of the samples adds up to."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from paceline.eval.baseline import Baseline
from paceline.features import ACTION, TASK, Batch, pad_key
from paceline.inference.interface import Predictor
from paceline.inference.predictor import seed_generators
from paceline.inference.translation import observed_keys
from paceline.metrics import STANDING_STILL
from paceline.policies.interface import LossTerm
from paceline.rng import draw


class HeldOutBatch(NamedTuple):
    positions: range
    """Of its samples among all that are scored. They key the noise."""
    batch: Batch
    """It has been through `on_host`."""
    still: np.ndarray | None
    """Each sample's action for standing still, if the policy predicts."""


@dataclass
class MetricSums:
    sums: dict[str, float] = field(default_factory=dict)
    """Of each loss term, and of the policy's other metrics, weighted by samples."""
    counts: Counter[str] = field(default_factory=Counter)
    error_sums: np.ndarray | float = 0.0
    """Of each joint's absolute error."""
    still_sums: np.ndarray | float = 0.0
    """The same, for standing still."""
    error_count: int = 0
    examples: list[dict[str, Any]] = field(default_factory=list)
    by_sample: list[tuple[range, np.ndarray, np.ndarray]] = field(default_factory=list)
    """Of each batch: its positions, and each sample's share of `error_sums` and of `error_count`."""

    def __add__(self, other: "MetricSums") -> "MetricSums":
        return MetricSums(
            {name: self.sums.get(name, 0) + other.sums.get(name, 0) for name in self.sums | other.sums},
            self.counts + other.counts,
            self.error_sums + other.error_sums,
            self.still_sums + other.still_sums,
            self.error_count + other.error_count,
            self.examples + other.examples,
            self.by_sample + other.by_sample,
        )

    def joint_errors(self) -> list[list[float]]:
        """Each joint's mean error: the policy's, and that of standing still."""
        return (np.array([self.error_sums, self.still_sums]) / self.error_count).tolist()

    def metrics(
        self, terms: dict[str, LossTerm], joints: Sequence[str], baseline: Baseline | None
    ) -> dict[str, float]:
        means = {name: total / max(1, self.counts[name]) for name, total in self.sums.items()}
        scores = {
            f"val/loss/{name}" if name in terms else f"val/{name}": mean for name, mean in means.items()
        }
        scores["val/loss"] = sum(terms[name].weight * mean for name, mean in means.items() if name in terms)
        if baseline is not None:
            errors, still = self.joint_errors()
            scores |= {"val/action_error": baseline.error(errors), STANDING_STILL: baseline.error(still)}
            for joint, error in zip(joints, errors, strict=True):
                scores[f"val/action_error/{joint}"] = error
        return scores


def evenly_spaced(total: int, most: int) -> np.ndarray:
    """The middles of `most` equal parts of range(total); all of it if `most` is 0."""
    count = min(total, most or total)
    return (2 * np.arange(count) + 1) * total // (2 * count)


def score_batch(
    predictor: Predictor, held_out: HeldOutBatch, seed: int, shown: Collection[int]
) -> MetricSums:
    """Call it inside `predictor.evaluating()`. The samples at the positions `shown` become examples."""
    policy, (positions, batch, still) = predictor.policy, held_out
    # The same noise at every step of training, so that two scores differ by the weights alone.
    place = {"seed": seed, "step": 0, "first": positions.start, "count": len(positions)}
    raw_batch = predictor.to_device(batch)
    inputs = predictor.processor(raw_batch)
    if not policy.config.capabilities.seeded_by_draws:
        seed_generators(f"{seed}/validation/{positions.start}")
    with predictor.autocast():
        sums = policy(inputs, predictor.to_device(draw(policy.loss_draws(), **place)))
    terms = {name: term for name, term in policy.loss_terms().items() if name in sums}
    others = [] if policy.config.builtin else [name for name in sums if name not in terms]
    losses = MetricSums(
        sums={name: float(sums[name]) for name in terms}
        | {name: float(sums[name]) * len(positions) for name in others},
        counts=Counter({name: _count(term, batch, len(positions)) for name, term in terms.items()})
        + Counter(dict.fromkeys(others, len(positions))),
    )
    if still is None:
        return losses

    unseen = {ACTION, *(pad_key(key) for key in (ACTION, *observed_keys(policy.config)))}
    observed = {key: value for key, value in raw_batch.items() if key not in unseen}
    predicted = predictor.actions(observed, draw(policy.predict_draws(), **place)).cpu().double()
    demonstrated, valid = _actions_ahead(batch, policy.config.windows().offsets[ACTION], predicted.shape[1])
    # The error counts the actions that a robot would carry out; the examples show the whole chunk.
    executed = valid & (torch.arange(valid.shape[1]) < policy.config.n_action_steps)
    predicted = predicted[:, : valid.shape[1]]
    errors = (predicted - demonstrated).abs()
    return losses + MetricSums(
        error_sums=errors[executed].sum(0).numpy(),
        by_sample=[(positions, errors.where(executed[..., None], 0).sum(1).numpy(), executed.sum(1).numpy())],
        still_sums=(torch.from_numpy(still)[:, None] - demonstrated)[executed].abs().sum(0).numpy(),
        error_count=int(executed.sum()),
        examples=[
            {
                "index": int(batch["index"][row]),
                "task": batch[TASK][row],
                "predicted": predicted[row][valid[row]].tolist(),
                "demonstrated": demonstrated[row][valid[row]].tolist(),
            }
            for row, position in enumerate(positions)
            if position in shown
        ],
    )


def _count(term: LossTerm, batch: Batch, samples: int) -> int:
    padded = batch.get(pad_key(term.unpadded)) if term.unpadded else None
    return term.elements * (samples if padded is None else int((~padded).sum()))


def _actions_ahead(batch: Batch, offsets: tuple[int, ...] | None, most: int) -> tuple[Tensor, Tensor]:
    """The demonstrated actions from the present frame's on (B, T, A), and which lie in the episode (B, T)."""
    if offsets is None:
        return batch[ACTION][:, None], torch.ones(len(batch[ACTION]), 1, dtype=torch.bool)
    ahead = slice(offsets.index(0), offsets.index(0) + most)
    return batch[ACTION][:, ahead], ~batch[pad_key(ACTION)][:, ahead]
