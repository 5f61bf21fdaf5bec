"""The simulators by the name that follows --env.type. Each is imported when it is first asked for."""

import contextlib
from collections.abc import Collection, Iterator
from importlib.metadata import EntryPoint, entry_points

from paceline.config.evaluation import EnvConfig
from paceline.envs.interface import GYM_SETTINGS, OPTIONAL_SETTINGS, SUITE_SETTINGS, Simulator
from paceline.errors import UserError

GROUP = "paceline.envs"
# Here and not in the package's metadata, so that they are found where Paceline isn't installed.
_BUILT_IN = (
    EntryPoint("pusht", "paceline.envs.pusht:PushT [pusht]", GROUP),
    EntryPoint("aloha", "paceline.envs.aloha:Aloha [aloha]", GROUP),
    EntryPoint("demo", "paceline.envs.demo:Discs", GROUP),
    EntryPoint("gym", "paceline.envs.gym:GymSimulator [gym]", GROUP),
    EntryPoint("metaworld", "paceline.envs.suites.metaworld:MetaWorld [metaworld]", GROUP),
    EntryPoint("libero", "paceline.envs.suites.libero:Libero [libero]", GROUP),
)
# Here and not on the classes, so that the flags are checked without importing a simulator.
_BUILT_IN_SETTINGS = {
    "pusht": GYM_SETTINGS,
    "aloha": GYM_SETTINGS,
    "metaworld": ("task", "task_ids", "obs_type", "observation_height", "observation_width", "kwargs"),
    "libero": ("task", "obs_type", *SUITE_SETTINGS),
    "demo": ("task", "kwargs"),
    "gym": ("task", "kwargs"),
}
SUITES = ("metaworld", "libero")


def simulator_names() -> list[str]:
    return [entry.name for entry in (*_BUILT_IN, *entry_points(group=GROUP))]


def find_simulator(name: str) -> EntryPoint:
    """Safe for a name out of anyone's file: it finds nothing but what is installed as a simulator."""
    found = [entry for entry in _BUILT_IN if entry.name == name] or [*entry_points(group=GROUP, name=name)]
    if not found:
        raise UserError(
            f"--env.type={name} is not supported. Use one of: {', '.join(simulator_names())}. "
            "Or install a package that registers it, or train without a simulator: --env=null."
        )
    if len(found) > 1:
        targets = " and ".join(entry.value for entry in found)
        raise UserError(f"--env.type={name} is registered as both {targets}. Uninstall all but one.")
    return found[0]


def check_settings(config: EnvConfig, declared: Collection[str] = OPTIONAL_SETTINGS) -> None:
    """Refuse what the simulator doesn't read. Another package's has `declared` that, once it is imported."""
    taken = _BUILT_IN_SETTINGS.get(config.type, declared)
    for name in OPTIONAL_SETTINGS:
        if name not in taken and getattr(config, name) not in (None, {}):
            other = ", or use --env.kwargs" if "kwargs" in taken else ""
            raise UserError(f"--env.type={config.type} doesn't take --env.{name}. Leave it out{other}.")
    if config.type == "gym" and not config.task:
        raise UserError("--env.type=gym needs a Gymnasium id. Pass --env.task=ID or --env.task=module:ID.")


def simulator_class(config: EnvConfig) -> type[Simulator]:
    entry = find_simulator(config.type)
    with _reporting_missing_packages(entry):
        try:
            found = entry.load()
        except AttributeError as error:
            raise UserError(f"{entry.value} can't be loaded: {error}. Check its entry point.") from error
    if Simulator not in getattr(found, "__mro__", ()):
        raise UserError(f"{entry.value} is no subclass of paceline.Simulator. Check its entry point.")
    check_settings(config, found.settings)
    return found


def prepare_simulator(config: EnvConfig) -> type[Simulator]:
    with _reporting_missing_packages(find_simulator(config.type)):
        (found := simulator_class(config)).prepare(config)
    return found


def open_simulator(config: EnvConfig) -> Simulator:
    with _reporting_missing_packages(find_simulator(config.type)):
        simulator = simulator_class(config)(config)
    if not simulator.spec.tasks:
        raise UserError(f"--env.type={config.type} has no task to play. Check --env.task.")
    return simulator


@contextlib.contextmanager
def _reporting_missing_packages(entry: EntryPoint) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        extra = f"{entry.dist.name if entry.dist else 'paceline'}[{','.join(entry.extras)}]"
        remedy = f"Install it, or the extra: pip install '{extra}'." if entry.extras else "Install it."
        raise UserError(
            f"--env.type={entry.name} needs a package that is missing: {error}\n{remedy}"
        ) from error
