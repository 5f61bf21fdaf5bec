"""LeRobot's learning-rate schedules, as functions of the step: they have no state to save."""

import math

from paceline.config.optimizer import SchedulerConfig

_POLYNOMIAL_FINAL_LR = 1e-7


def rate_factor(schedule: SchedulerConfig, done: int, total: int, peak_lr: float) -> float:
    """The share of the peak rate in the update that follows `done` updates, of `total`."""
    warmup = schedule.num_warmup_steps or 0
    if schedule.type == "cosine_decay_with_warmup":
        return _cosine_decay(schedule, done, total)
    if schedule.type == "warmup_stable_decay":
        floor = schedule.min_lr_ratio or 0
        return floor + (1 - floor) * _trapezoid(schedule, done, total)
    if schedule.type == "frozen_warmup_constant":
        return _after_freezing(schedule, done, total)
    if schedule.type == "vqbet":
        done -= schedule.num_vqvae_training_steps or 0
    shape = schedule.name if schedule.type == "diffuser" else schedule.type
    if shape == "constant" or done < 0:
        return 1.0
    if done < warmup:
        return done / warmup
    progress = (done - warmup) / max(1, total - warmup)
    match shape:
        case "constant_with_warmup":
            return 1.0
        case "linear":
            return 1 - progress
        case "polynomial":
            return 1 - progress + progress * _POLYNOMIAL_FINAL_LR / (peak_lr or 1)
        case "vqbet":
            return _half_cosine(progress * 2 * (schedule.num_cycles or 0))
        case _:
            return _half_cosine(progress)


def _cosine_decay(schedule: SchedulerConfig, done: int, total: int) -> float:
    warmup, length = schedule.num_warmup_steps or 0, schedule.num_decay_steps or total
    if total < length:
        warmup, length = int(warmup * (total / length)), total
    if done < warmup:
        return (done + 1) / (warmup + 1)
    floor = (schedule.decay_lr or 0) / (schedule.peak_lr or 1)
    # The cosine starts at step 0, not where the warm-up ends.
    return floor + (1 - floor) * _half_cosine(min(done / length, 1))


def _trapezoid(schedule: SchedulerConfig, done: int, total: int) -> float:
    warmup, length = schedule.num_warmup_steps or 0, schedule.num_decay_steps or 0
    if done < warmup:
        return _fall(schedule.warmup_type, 1 - done / warmup)
    start = total - length if schedule.num_stable_steps is None else warmup + schedule.num_stable_steps
    if not start <= done < start + length:
        return float(done < start)
    halves = 2 * (schedule.num_cycles or 0) if schedule.decay_type == "cosine" else 1
    return _fall(schedule.decay_type, halves * (done - start) / length)


def _fall(shape: str | None, progress: float) -> float:
    """From 1 to 0. A warm-up is the same, backwards."""
    if shape == "cosine":
        return _half_cosine(progress)
    return 1 - (progress if shape == "linear" else math.sqrt(progress))


def _after_freezing(schedule: SchedulerConfig, done: int, total: int) -> float:
    warmup, age = schedule.num_warmup_steps, done - (schedule.freeze_steps or 0)
    if age <= 0 and (warmup or schedule.freeze_steps):
        return 0.0
    # Three ramps, each as the steps from its zero and its length.
    length = schedule.decay_steps or 0
    ramps = ((age, warmup), (length - age, length), (total - done, schedule.cooldown_steps))
    return math.prod(min(max(steps / span, 0), 1) for steps, span in ramps if span)


def _half_cosine(progress: float) -> float:
    return (1 + math.cos(math.pi * progress)) / 2
