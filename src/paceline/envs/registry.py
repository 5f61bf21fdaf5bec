"""From --env.* to a simulator."""

import importlib
import os
import sys
from pathlib import Path

from paceline.config.evaluation import EnvConfig
from paceline.envs.interface import Simulator
from paceline.errors import UserError

_CLASSES = {"pusht": "PushT", "aloha": "Aloha", "demo": "Discs", "gym": "GymSimulator"}


def open_simulator(config: EnvConfig) -> Simulator:
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
    if ":" in (config.task or "") and str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))  # for the user's own module; last, so that it hides no library
    try:
        module = importlib.import_module(f"paceline.envs.{config.type}")
        return getattr(module, _CLASSES[config.type])(config)
    except ModuleNotFoundError as error:
        raise UserError(
            f"--env.type={config.type} needs a package that is missing: {error}\n"
            f"Install it, or the extra: pip install 'paceline[{config.type}]'."
        ) from error
