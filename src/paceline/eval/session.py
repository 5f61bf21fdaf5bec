"""`paceline eval` on one rank: each checkpoint is scored in turn, and then they are compared."""

import contextlib
import logging
import re
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, cast

from paceline.checkpoint.run_folder import write_json
from paceline.checkpoint.state import read_state
from paceline.compat.files import LEROBOT_NAME, OUR_NAME, read_json
from paceline.compat.pretrained import Pretrained
from paceline.config.evaluation import EvalRunConfig
from paceline.config.policy import PolicyConfig
from paceline.config.serialization import encode
from paceline.device.precision import resolve_precision
from paceline.distributed.world import World
from paceline.errors import UserError
from paceline.eval.comparison import Scores, compare, comparison_lines, short_names
from paceline.eval.journal import Journal
from paceline.eval.results import success_line, table_lines
from paceline.eval.served import ServedPredictor
from paceline.eval.simulation import Simulation
from paceline.inference.interface import Predictor
from paceline.inference.loading import choose_weights, load_predictor
from paceline.inference.served import ServedConfig
from paceline.launch.accelerate import launcher_settings

logger = logging.getLogger(__name__)

_Scored = tuple[dict[str, Any], Scores]


class Session:
    def __init__(
        self, config: EvalRunConfig, world: World, folder: Path, stack: contextlib.ExitStack
    ) -> None:
        """`stack` closes the connections to servers."""
        self._config, self._world, self._stack = config, world, stack
        self._folder = world.from_main(lambda: folder)
        policies = [config.policy, *config.compared] if config.compare else [config.policy]
        with world.patient():
            self._checkpoints = [self._open(policy) for policy in policies]
        self._names = short_names([str(policy.pretrained_path) for policy in policies])
        if len({_place_of(saved) for _, saved in self._checkpoints}) < len(policies):
            raise UserError("--compare names weights that are scored already. Name each checkpoint once.")
        # Each rank has followed the links by itself. Only the ends are compared, as machines mount disks elsewhere.
        opened = tuple(Path(_place_of(saved)).parts[-2:] for _, saved in self._checkpoints)
        if len(set(world.gather(opened))) > 1:
            raise UserError(
                "The ranks have found different checkpoints, as they do if training saves one meanwhile. "
                "Repeat the command, or name a step's folder."
            )
        self._journals: list[Journal] = []

    def run(self) -> dict[str, Any]:
        scored = list(self._in_simulator() if self._config.env else self._on_held_out())
        results = self._compare([scores for _, scores in scored]) if scored[1:] else scored[0][0]
        for journal in self._journals:
            journal.discard()
        return results

    def _open(self, policy: PolicyConfig) -> tuple[PolicyConfig, Pretrained | ServedPredictor]:
        assert policy.pretrained_path is not None
        if isinstance(policy, ServedConfig):
            served = self._stack.enter_context(contextlib.closing(ServedPredictor(policy, self._config)))
            return served.policy.config, served
        return policy, choose_weights(
            policy.pretrained_path, policy.pretrained_revision, self._config.ema.use_for_eval
        )

    def _load(self, policy: PolicyConfig, saved: Pretrained | ServedPredictor) -> Predictor:
        if isinstance(saved, ServedPredictor):
            logger.info("Server     %s", saved.url)
            return cast(Predictor, saved)
        flag, world = self._config.accelerator.mixed_precision, self._world
        precision = resolve_precision(flag, policy, launcher_settings().precision, world.device)
        with world.patient():
            predictor = load_predictor(saved, policy, world.device, precision.autocast)
        logger.info("Weights    %s", saved.folder)
        logger.info("Ranks      %d on %s, in %s", world.size, world.device.type, precision)
        return predictor

    def _in_simulator(self) -> Iterator[_Scored]:
        for place, (policy, saved) in enumerate(self._checkpoints):
            with self._world.patient():
                simulation = Simulation(self._config, self._world, policy, saved.robot.tasks, saved.robot)
            with contextlib.closing(simulation):
                for other, its_weights in self._checkpoints[1:] if place == 0 else ():
                    simulation.fit(other, its_weights.robot)  # now, and not after hours
                    simulation.prompts(other, its_weights.robot.tasks)
                info = self._play(simulation, place)
            overall = info["overall"]
            for line in table_lines(info):
                logger.info(line)
            logger.info(
                "Reward     best %(avg_max_reward).3f and total %(avg_sum_reward).3f, on average", overall
            )
            columns = [task["metrics"] for task in info["per_task"]]
            if overall["reports_success"]:
                logger.info(success_line(overall))
                yield (
                    info,
                    Scores("pc_success", [100.0 * won for each in columns for won in each["successes"]]),
                )
            else:
                yield (
                    info,
                    Scores("avg_sum_reward", [total for each in columns for total in each["sum_rewards"]]),
                )

    def _play(self, simulation: Simulation, place: int) -> dict[str, Any]:
        """A method of its own, so that one policy's memory is free before the next is loaded."""
        config, tasks = self._config, simulation.spec.tasks
        predictor = self._load(simulation.policy_config, self._checkpoints[place][1])
        folder = self._world.from_main(partial(_make_folder, self._folder_of(place)))
        where = tasks[0].name if len(tasks) == 1 else f"each of {len(tasks)} tasks"
        logger.info("Episodes   %d in %s, from seed %d", config.eval.n_episodes, where, config.seed)
        journal = None
        if not isinstance(predictor, ServedPredictor):  # a server's weights may have changed meanwhile
            journal = simulation.journal(
                predictor, folder, None if config.output_dir else self._folder.parents[1]
            )
            self._journals.append(journal)
        info = simulation.play(predictor, folder, journal, show_progress=True)
        self._world.from_main(partial(self._describe, place, simulation.policy_config))
        logger.info("Results    %s", folder / "eval_info.json")
        return info

    def _on_held_out(self) -> Iterator[_Scored]:
        from paceline.eval.held_out import HeldOut, error_lines  # a simulator needs no reader of datasets

        checkpoints = cast(list[tuple[PolicyConfig, Pretrained]], self._checkpoints)  # servers were refused
        held_out = HeldOut(self._config, self._world, checkpoints)
        for place, (policy, saved) in enumerate(checkpoints):
            with self._world.patient():
                policy, dataset = held_out.open(policy, saved)
            file = self._world.from_main(partial(_make_folder, self._folder_of(place))) / "held_out.json"
            results = held_out.score(self._load(policy, saved), dataset)
            self._world.from_main(partial(write_json, file, results))
            self._world.from_main(partial(self._describe, place, policy))
            logger.info("\n".join([f"Results    {file}", *error_lines(results)]))
            errors = [episode["action_error"] for episode in results["per_episode"]]
            yield results, Scores("action_error", errors, lower_is_better=True)

    def _compare(self, scores: list[Scores]) -> dict[str, Any]:
        if len({each.metric for each in scores}) > 1:
            raise UserError(
                "The simulator reported success to only some checkpoints. Have it always report it."
            )
        entries = [
            {
                "name": self._names[place],
                "path": saved.url if isinstance(saved, ServedPredictor) else str(saved.folder),
                "folder": self._folder_of(place).name,
            }
            for place, (_, saved) in enumerate(self._checkpoints)
        ]
        comparison = compare(entries, scores)
        self._world.from_main(partial(write_json, file := self._folder / "comparison.json", comparison))
        logger.info("\n".join([f"\nComparison {file}", *comparison_lines(comparison)]))
        return comparison

    def _describe(self, place: int, policy: PolicyConfig) -> None:
        """What was scored, and how, for whoever reads the folder later."""
        saved = self._checkpoints[place][1]
        training = _trained_with(saved.folder.resolve()) if isinstance(saved, Pretrained) else None
        settings = {"checkpoint": _place_of(saved), "training": training} | encode(self._config)
        write_json(self._folder_of(place) / "eval_config.json", settings | {"policy": encode(policy)})

    def _folder_of(self, place: int) -> Path:
        name = re.sub(r"[^\w.-]+", "_", self._names[place]).strip("_.")[-60:]
        return self._folder / f"{place}_{name}" if self._checkpoints[1:] else self._folder


def _trained_with(weights: Path) -> dict[str, Any] | None:
    """The settings of the training, with its presets filled in where the whole checkpoint is at hand."""
    with contextlib.suppress(OSError, UserError, KeyError):
        return read_state(weights.parent).config
    for name in (OUR_NAME, LEROBOT_NAME):
        with contextlib.suppress(UserError):  # an evaluation needs neither
            return read_json(weights / name)
    return None


def _place_of(saved: Pretrained | ServedPredictor) -> str:
    return saved.url if isinstance(saved, ServedPredictor) else str(saved.folder.resolve())


def _make_folder(folder: Path) -> Path:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise UserError(f"Can't write to {folder}: {error.strerror}. Choose another --output_dir.") from error
    return folder
