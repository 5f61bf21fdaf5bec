"""The speed-ups that a trial may turn on, and the runs to which each can apply."""

from dataclasses import dataclass
from functools import reduce

from paceline.config.parallel import AUTO
from paceline.config.train import TrainConfig
from paceline.data.transforms.augment import Augmenter
from paceline.training.context import RunContext

GRAPHS, COMPILE = "accelerator.cuda_graphs", "accelerator.compile.enable"


@dataclass(frozen=True)
class Variant:
    name: str
    switches: frozenset[str] = frozenset()
    """The flags that it turns on."""
    warm_up_s: float = 0.0
    """A guess at what it adds to a run's start, by which to judge whether a trial is worth its time."""
    saving: float = 0.0
    """Likewise, the share of a step's time that it may save."""

    def apply(self, config: TrainConfig) -> None:
        for switch in self.switches:
            *sections, name = switch.split(".")
            setattr(reduce(getattr, sections, config), name, True)


PLAIN = Variant("plain")
VARIANTS = (
    Variant("CUDA graphs", frozenset({GRAPHS}), warm_up_s=2, saving=0.5),
    Variant("CUDA graphs and compilation", frozenset({GRAPHS, COMPILE}), warm_up_s=60, saving=0.25),
    Variant("compilation", frozenset({COMPILE}), warm_up_s=60, saving=0.25),
)
"""In the order of their trials, the cheapest first."""


def is_static(config: TrainConfig) -> bool:
    """A few batches prove nothing about a model whose Python may do otherwise on the next."""
    return config.policy.capabilities.static_step and not config.extra_losses


def open_switches(context: RunContext) -> set[str]:
    """Those that are left at auto, and that the run wouldn't refuse."""
    config, layout = context.config, context.layout
    switches = set()
    if (
        config.accelerator.cuda_graphs is AUTO
        and context.world.device.type == "cuda"
        and is_static(config)
        and not layout.uses_fsdp
        and not Augmenter(config.dataset.image_transforms, config.policy.cameras).on_host
    ):
        switches.add(GRAPHS)
    if layout.compile.enable is AUTO and config.policy.capabilities.transformable:
        switches.add(COMPILE)
    return switches


def candidates(switches: set[str]) -> list[Variant]:
    return [variant for variant in VARIANTS if variant.switches <= switches]
