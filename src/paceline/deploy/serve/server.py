"""Starting and stopping the server."""

import contextlib
import importlib.util
import itertools
import logging
import shlex
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING

from paceline.config.fields.section import check_sections
from paceline.deploy.serve.access import Access
from paceline.deploy.serve.config import ServeConfig
from paceline.device.heap import keep_heap
from paceline.errors import UserError
from paceline.formatting import counted
from paceline.launch.signals import on_stop_signals
from paceline.tracking.console import console

if TYPE_CHECKING:
    from paceline.inference.agent import Agent

logger = logging.getLogger(__name__)


def serve(agent: "Agent", config: ServeConfig | None = None) -> None:
    """Answer clients with the policy that `load_policy` has returned, until Ctrl-C or SIGTERM."""
    config = config or ServeConfig()
    serve_with(agent, config, check(config))


def check(config: ServeConfig) -> Access:
    """All that can be refused before a policy has loaded."""
    if not isinstance(config, ServeConfig):
        raise UserError("serve takes an agent from load_policy, and a ServeConfig.")
    config.__post_init__()
    check_sections(config)
    if config.zenoh.port and not importlib.util.find_spec("zenoh"):
        raise UserError("--zenoh.port needs Zenoh. Install it with: pip install 'paceline[zenoh]'")
    access = Access.of(config)
    access.ssl_context()
    return access


def serve_with(agent: "Agent", config: ServeConfig, access: Access) -> None:
    keep_heap()  # on any device, for the requests
    stop = threading.Event()
    with console(rank=0) as log, listening(agent, config, access), on_stop_signals(lambda _: stop.set()):
        log.setLevel(logging.CRITICAL)  # it has no file, and would keep every line in memory
        logger.info("Ready. Ctrl-C stops the server.")
        while not stop.wait(0.2):  # a signal may land on another thread, and wakes none
            pass


@contextlib.contextmanager
def listening(agent: "Agent", config: ServeConfig, access: Access) -> Iterator[str]:
    """Yields the URL."""
    from paceline.deploy.serve.contract import capabilities
    from paceline.deploy.serve.observations import Reader
    from paceline.deploy.serve.websocket_server import OpenpiServer
    from paceline.inference.host import Host

    host, seeds = Host(agent), itertools.count(config.seed)
    about = host.description
    reader = Reader(about, config)
    with contextlib.ExitStack() as stack:
        stack.callback(host.worker.shutdown)
        chunk_size = host.warm_up()
        contract = capabilities(about, config, chunk_size) if config.zenoh.port else None
        openpi = stack.enter_context(contextlib.closing(OpenpiServer(host, reader, access, config, seeds)))
        shapes = [f"{name} {frame.shape}" for name, frame in about.blank_frame().items()]
        frames = f"the last {about.history} frames of " if about.history > 1 else ""
        actions = counted(about.n_action_steps, "action")
        logger.info("Policy     %s on %s, %s in each answer", about.policy, host.predictor.device, actions)
        logger.info("Reads      %s%s", frames, ", ".join(shapes + ["prompt"] * about.reads_task))
        logger.info("Admits     %s", access.describe())
        logger.info("openpi     %s", openpi.url)
        if contract:
            from paceline.deploy.serve.zenoh_server import LeRobotServer

            lerobot = LeRobotServer(host, reader, access, config, seeds, contract)
            stack.callback(lerobot.close)
            flags = {"type": "remote", "endpoint": lerobot.endpoint}
            flags |= {"deployment": config.zenoh.deployment, "semantics": config.zenoh.semantics}
            words = [f"--inference.{name}={value}" for name, value in flags.items()]
            command = shlex.join(["lerobot-rollout", *words, f"--fps={1 / contract['action_interval']:g}"])
            logger.info("LeRobot    with your robot's flags:\n  %s", command)
        if not (access.address.is_loopback or access.tls.cert_file):
            logger.warning("Nothing is encrypted. On a network that others share, add --tls.cert_file.")
        yield openpi.url
