"""A `PolicyConfig` class for each of LeRobot's policies, made from LeRobot's own, so that its flags are ours."""

import contextlib
import dataclasses
import functools
import typing
from collections.abc import Iterator
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, ClassVar, Self

from paceline.bridge.data import DataFacts
from paceline.config.capabilities import Capabilities, Implementation
from paceline.config.fields.schema import alternatives, hidden, own_settings
from paceline.config.optimizer import OPTIMIZERS, SCHEDULERS, OptimizerConfig, SchedulerConfig
from paceline.config.policy import PolicyConfig, RunFacts
from paceline.config.registry import POLICY_TYPES
from paceline.config.serialization import encode
from paceline.errors import UserError
from paceline.features import ACTION, STATE, Windows

if TYPE_CHECKING:
    from paceline.data.interface import Dataset

REWARD = "next.reward"
REWARD_AS_OBSERVED = "observation.next_reward"
"""The loader reads observations and actions alone, so rewards travel under this name."""

_WITHOUT_LANGUAGE = ("vqbet", "tdmpc", "gaussian_actor")
# These are their plain kind, with groups of parameters.
_OPTIMIZER_KINDS = {"xvla-adamw": "adamw"}
_OWN_PRESET = "Choose your own: --use_policy_training_preset=false, with --optimizer.* and --scheduler.*."
# Paceline can't see where such a model's blocks are, or what its forward changes.
_CAPABILITIES = Capabilities(
    weights_samples=True, transformable=False, keeps_episode_state=True, loads_in_lerobot=True
)


@dataclass
class BridgedConfig(PolicyConfig):
    implementation = Implementation(
        model="paceline.bridge.policy:BridgedPolicy",
        processor="paceline.bridge.processor:BridgedProcessor",
        format="paceline.bridge.format:BridgedFormat",
        predictor="paceline.bridge.predictor:BridgedPredictor",
    )
    caveats: ClassVar[dict[str, str]] = {
        "topology": "NOT the same run on another number of ranks: "
        "the policy draws its own noise, and takes its own means",
        "bridge": "LeRobot's own model and processors, so steps may wait for the device, "
        "and nothing frozen is cached;\n"
        f"{'':10} a resume is exact only if the model keeps its state in parameters and buffers",
    }
    runs_saved_pipelines = preset_has_groups = True
    lerobot_class: ClassVar[Any]

    trusted: bool = hidden(False)
    """Whether the model and its processors may import code that settings name, as from the Hub."""
    uses_groups: bool = hidden(True)
    data_facts: DataFacts | None = hidden(None)  # noqa: RUF009 (it makes a field)

    def __post_init__(self) -> None:
        self.input_features = {k: v for k, v in self.input_features.items() if k != REWARD_AS_OBSERVED}
        super().__post_init__()
        unmapped = {each.type.value: "IDENTITY" for each in self.features.values()}
        self.normalization_mapping = unmapped | self.normalization_mapping

    def theirs(self) -> Any:
        """The same settings, as LeRobot's config."""
        import draccus

        from paceline.device.selection import default_device  # which imports torch

        values = encode(self) | {"device": self.device or default_device()}
        values["trust_remote_code"] = self.trusted
        given = {each.name for each in dataclasses.fields(self.lerobot_class) if each.init}
        given -= {name for name in ("input_features", "output_features") if not values[name]}
        with refusals(self.type):
            theirs = draccus.decode(self.lerobot_class, {k: v for k, v in values.items() if k in given})
            if self.data_facts is not None and self.output_features:  # as LeRobot's training does
                if hasattr(theirs, "set_dataset_feature_metadata"):
                    theirs.set_dataset_feature_metadata(self.data_facts.features)
                theirs._runtime_dataset_meta = self.data_facts
        return theirs

    def with_data(self, dataset: "Dataset") -> Self:
        """For training on `dataset`, unless that needs more of LeRobot's loop than ours can give."""
        from lerobot.policies import PreTrainedPolicy, get_policy_class

        if {*self.data_renames().values()} - dataset.features.keys():
            raise UserError(
                f"{self.type} learns from rewards, and the data has none. Use a LeRobot dataset with {REWARD}."
            )
        super().with_data(dataset)
        theirs = self.theirs()
        with refusals(self.type):
            saves = get_policy_class(self.type)._save_pretrained
        needs = {
            "writes its checkpoints in a way of its own": saves is not PreTrainedPolicy._save_pretrained,
            "leaves out the first frames of episodes": getattr(theirs, "drop_n_first_frames", 0),
            "fits a tokenizer to the data's files": getattr(theirs, "auto_fit_fast_tokenizer", False)
            and theirs.enable_fast_action_loss,
            "loads only a part of its base": not getattr(theirs, "load_action_modules", True),
            "learns from the data's language columns": getattr(theirs, "recipe", None) is not None
            and dataset.known_names & {"language_persistent", "language_events"},
        }
        for need, applies in needs.items():
            if applies:
                raise UserError(
                    f"This {self.type} {need}, which Paceline can't do. Train it with lerobot-train."
                )
        return replace(self, data_facts=DataFacts.of(dataset))

    def for_run(self, run: RunFacts) -> Self:
        names: Any = {"action_feature_names": run.joints} if hasattr(self, "action_feature_names") else {}
        return replace(self, device=run.device, uses_groups=run.uses_preset, **names)

    def allow_remote_code(self, allowed: bool) -> None:
        self.trusted = allowed

    def data_renames(self) -> dict[str, str]:
        return {REWARD: REWARD_AS_OBSERVED} if REWARD_AS_OBSERVED in self.windows().offsets else {}

    def windows(self) -> Windows:
        theirs = self.theirs()
        observed, seen, felt, actions, rewards = (
            None if offsets is None else tuple(offsets)
            for offsets in (
                theirs.observation_delta_indices,
                getattr(theirs, "image_observation_delta_indices", None) or theirs.observation_delta_indices,
                getattr(theirs, "state_observation_delta_indices", None) or theirs.observation_delta_indices,
                theirs.action_delta_indices,
                theirs.reward_delta_indices,
            )
        )
        # LeRobot's loader gives a single frame of video no time axis; its policies make up the empty cameras.
        own = dict.fromkeys(self.cameras, None if seen == (0,) else seen) | {STATE: felt}
        offsets = {key: own.get(key, observed) for key in self.input_features if "empty_camera" not in key}
        offsets |= {ACTION: actions} | ({REWARD_AS_OBSERVED: rewards} if rewards else {})
        return Windows(offsets, getattr(theirs, "drop_n_last_frames", 0))

    def check_features(self) -> None:
        with refusals(self.type):
            self.theirs().validate_features()

    def optimizer_preset(self) -> OptimizerConfig:
        preset = self.theirs().get_optimizer_preset()
        if (kind := _OPTIMIZER_KINDS.get(preset.type, preset.type)) not in OPTIMIZERS:
            raise UserError(
                f"The preset of {self.type} has the optimizer {kind}, which Paceline lacks. {_OWN_PRESET}"
            )
        return OptimizerConfig(type=kind, **_shared_fields(preset, OptimizerConfig))

    def scheduler_preset(self) -> SchedulerConfig:
        if (preset := self.theirs().get_scheduler_preset()) is None:
            return SchedulerConfig(type="constant")
        if preset.type not in SCHEDULERS:
            raise UserError(
                f"The preset of {self.type} has the schedule {preset.type}, which Paceline lacks. {_OWN_PRESET}"
            )
        return SchedulerConfig(type=preset.type, **_shared_fields(preset, SchedulerConfig))

    def __reduce__(self) -> tuple[Any, ...]:
        """Each rank makes the class again."""
        return _blank, (self.type,), vars(self)


@functools.cache
def bridged_class(name: str) -> type[BridgedConfig]:
    known = _lerobot_configs(name)
    if name not in known:
        others = ", ".join(sorted(known.keys() - POLICY_TYPES.keys()))
        raise UserError(f"{_unknown(name)} The installed LeRobot adds: {others}.")
    theirs = known[name]
    # Of the settings that all policies have, only these take LeRobot's default: it would upload, for one.
    ours = own_settings(PolicyConfig).keys() - {
        "n_obs_steps",
        "n_action_steps",
        "normalization_mapping",
        "use_amp",
        "dtype",
        "license",
    }
    annotations = typing.get_type_hints(theirs)
    fields = {"n_action_steps": (int, hidden(1))} | {
        each.name: _as_ours(each, annotations[each.name])
        for each in dataclasses.fields(theirs)
        if each.name not in {*ours, "use_peft", "trust_remote_code"}
    }
    # Where a size does matter, the check of the weights' shapes finds it.
    is_vla = name not in _WITHOUT_LANGUAGE
    return dataclasses.make_dataclass(
        theirs.__name__,
        [(field, annotation, default) for field, (annotation, default) in fields.items()],
        bases=(BridgedConfig,),
        namespace={"type": name, "lerobot_class": theirs, "reads_task": is_vla, "pads_vectors": is_vla}
        | {"capabilities": _CAPABILITIES}
        | {"resizes_images": name == "fastwam"},  # whose saved features have the size after its own resizing
        kw_only=True,
    )


@contextlib.contextmanager
def refusals(policy_type: str) -> Iterator[None]:
    """LeRobot refuses settings, and missing libraries and downloads, with ordinary exceptions."""
    from urllib.error import URLError

    from draccus.utils import DraccusException

    try:
        yield
    except URLError as error:
        raise UserError(
            f"LeRobot's {policy_type} can't download its pretrained weights: {error.reason}. Run it once with a "
            "network or, for a ResNet's, add --policy.pretrained_backbone_weights=null."
        ) from error
    except (ValueError, TypeError, OSError, ImportError, NotImplementedError, DraccusException) as error:
        cause = error.__cause__ if isinstance(error, DraccusException) and error.__cause__ else error
        raise UserError(f"LeRobot's {policy_type} refuses: {' '.join(str(cause).split())}") from error


def _lerobot_configs(wanted: str) -> dict[str, Any]:
    found = find_spec("lerobot")
    if found is None or found.origin is None:  # a mere folder of that name, such as a clone, has none
        raise UserError(
            f"{_unknown(wanted)} LeRobot's other policies, such as vqbet, train here too, "
            "on Python 3.12 or later: pip install 'paceline[lerobot]'"
        )
    import lerobot.policies  # noqa: F401 (which registers them)
    from lerobot.configs import PreTrainedConfig
    from lerobot.utils.import_utils import register_third_party_plugins

    if not hasattr(PreTrainedConfig, "trust_remote_code"):  # before that, some policies ran Hub code unasked
        raise UserError(
            f"{_unknown(wanted)} LeRobot's other policies need LeRobot 0.7.1 or later: "
            "pip install -U 'paceline[lerobot]'"
        )
    register_third_party_plugins()
    return PreTrainedConfig.get_known_choices()


def _unknown(name: str) -> str:
    return f"The policy type {name!r} is unknown. Use one of: {', '.join(POLICY_TYPES)}; or package.module:Class."


def _as_ours(theirs: dataclasses.Field[Any], annotation: Any) -> tuple[Any, Any]:
    """A field's type and default. What isn't plain data is held as LeRobot's config.json spells it."""
    import draccus
    import torch

    default, make = theirs.default, theirs.default_factory
    kinds = alternatives(annotation)
    if torch.dtype in kinds:
        return str | None, dataclasses.field(default=default and str(default).removeprefix("torch."))
    if theirs.name == "normalization_mapping" and callable(make):
        return dict[str, str], dataclasses.field(default_factory=lambda: encode(make()))
    if hasattr(kinds[0], "to_json_string") and callable(make):  # one of transformers' configs
        return dict[str, Any], dataclasses.field(default_factory=lambda: draccus.encode(make()))
    return annotation, dataclasses.field(default=default, default_factory=make)


def _shared_fields(preset: Any, ours: type) -> dict[str, Any]:
    return {name: value for name, value in dataclasses.asdict(preset).items() if name in own_settings(ours)}


def _blank(policy_type: str) -> BridgedConfig:
    return object.__new__(bridged_class(policy_type))
