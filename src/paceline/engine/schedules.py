"""LeRobot's learning-rate schedules, as functions of the step: they have no state to save."""

import math

from paceline.config.optimizer import SchedulerConfig

_POLYNOMIAL_FINAL_LR = 1e-7


def rate_factor(schedule: SchedulerConfig, done: int, total: int, peak_lr: float) -> float:
    """The share of the peak rate in the update that follows `done` updates, of `total`."""
    warmup = schedule.num_warmup_steps or 0
    if schedule.type == "cosine_decay_with_warmup":
        return _cosine_decay(schedule, done, total)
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


def _half_cosine(progress: float) -> float:
    return (1 + math.cos(math.pi * progress)) / 2
