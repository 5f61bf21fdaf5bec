"""What a policy declares about itself. Training, evaluation and inference ask this, and not for its class."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    """Promises that can't be checked from outside. The defaults are safe for any model."""

    static_step: bool = False
    """`forward` and `predict` run the same kernels for the same shapes, and never read a tensor's values
    in Python. CUDA graphs may then replay them, which skips that Python."""
    seeded_by_draws: bool = False
    """All its random numbers but dropout masks come through `draws`, so torch's generators need no seed."""
    ordered_units: bool = False
    """`forward` runs `units()` in their order, so FSDP may fetch each one's weights ahead."""
    resident_frames: bool = False
    """Its processor reads no image on the host, so frames may stay on the device."""
    channels_last: bool = False
    """Its convolutions' weights may be stored channels last, which is faster on a GPU."""
    constant_buffers: bool = False
    """`forward` changes no buffer but BatchNorm's, so ranks needn't share them after each step."""
    weights_samples: bool = False
    """`forward` multiplies each sample's mean loss by the batch's `sample_weight`, if it has one."""

    transformable: bool = True
    """It may be sharded, compiled and recomputed."""
    batched_rollouts: bool = True
    """A prediction depends on no other in its batch, so that several episodes may share one."""
    keeps_episode_state: bool = False
    """It acts one frame at a time, in one episode, through a predictor of its own. It gives no chunks."""
    loads_in_lerobot: bool = False
    """LeRobot has its code, and so can load its checkpoints."""


@dataclass(frozen=True, kw_only=True)
class Implementation:
    """The classes behind a config, each as module:name. By name, since reading flags must import no torch."""

    model: str | None = None
    """Makes the `Policy` from the config."""
    processor: str = "paceline.policies.processor:Processor"
    format: str = "paceline.compat.formats:Format"
    """Reads and writes its checkpoints."""
    predictor: str | None = None
    """For a policy that doesn't act through `predict`."""
