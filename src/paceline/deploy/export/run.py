"""From a checkpoint to a checked ONNX file."""

import contextlib
import json
import logging
import shlex
import tempfile
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir
import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass

from paceline.config.policy import PolicyConfig
from paceline.deploy.export.check import TOLERANCE, compare, make_cases
from paceline.deploy.export.cpu_layers import use_cpu_layers
from paceline.deploy.export.graph import WholePolicy
from paceline.deploy.export.scan import close_loop, mark_loop
from paceline.errors import PacelineError, UserError
from paceline.features import ACTION
from paceline.inference.agent import Agent
from paceline.robot import Robot

_OPSET = 18


@dataclass(frozen=True)
class Exported:
    files: list[Path]
    inputs: dict[str, str]
    output: str
    gap: float
    seconds: float


def export_policy(agent: Agent, output: Path, task: str | None = None, target: str = "cpu") -> Exported:
    """Uses up `agent`, which must be on the CPU. `output` is written only once the file has passed its check."""
    predictor, robot = agent.parts
    task = _instruction(agent.config, robot, task)
    predictor.processor.expect([task])
    whole = WholePolicy(predictor, robot, agent.features, task)
    # Beside the output, since a rename can't cross disks.
    with tempfile.TemporaryDirectory(dir=output.parent, prefix=".export-") as scratch:
        cases = make_cases(whole, predictor, task)
        if target == "cpu":
            use_cpu_layers(whole)
        program = _trace(whole, {name: torch.from_numpy(value) for name, value in cases[0].inputs.items()})
        settings = {
            "fps": agent.fps,
            "n_obs_steps": whole.frames,
            "temporal_ensemble_coeff": whole.config.ensembling_coefficient,
            "joints": agent.joints,
            "task": task if whole.config.reads_task else None,
        }
        program.model.metadata_props.update({name: json.dumps(value) for name, value in settings.items()})
        draft = Path(scratch, output.name)
        program.save(draft)
        gap, seconds = compare(draft, whole, cases)
        if not gap <= TOLERANCE:
            raise PacelineError(
                f"The exported policy differs from the checkpoint by {gap:.1e} in normalized units, where "
                f"{TOLERANCE:.0e} is allowed, so {output} was not written. Use `paceline serve` for this checkpoint."
            )
        files = [
            file.replace(output.with_name(file.name))
            for file in sorted(Path(scratch).iterdir(), reverse=True)
        ]
    graph = program.model.graph
    inputs = {str(value.name): _describe(value) for value in graph.inputs}
    return Exported(files, inputs, _describe(graph.outputs[0]), gap, seconds)


def _instruction(config: PolicyConfig, robot: Robot, typed: str | None) -> str:
    if not config.reads_task:
        if typed is not None:
            raise UserError(f"{config.type} reads no instruction. Leave out --task.")
        return ""
    if typed is None and len(robot.tasks) != 1:
        example = shlex.quote(robot.tasks[0]) if robot.tasks else "'Pick up the cube.'"
        raise UserError(f"An exported {config.type} follows one instruction. Name it, as in --task={example}")
    return robot.tasks[0] if typed is None else typed


def _trace(whole: WholePolicy, example: dict[str, torch.Tensor]) -> torch.onnx.ONNXProgram:
    with torch.no_grad(), _quiet():
        mark_loop(whole.eval())
        program = torch.onnx.export(
            whole,
            kwargs={"inputs": example},
            input_names=list(example),
            output_names=[ACTION],
            opset_version=_OPSET,
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    close_loop(program.model.graph)
    ClearMetadataAndDocStringPass()(program.model)  # they hold the paths of the source files
    graph = program.model.graph
    for value in (*graph.inputs, *graph.outputs, *graph.initializers.values()):
        value.metadata_props.clear()
    return program


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The exporter reports on its own workings. The check says whether its result is right."""
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(logging.NOTSET)


def _describe(value: ir.Value) -> str:
    assert value.dtype is not None and value.shape is not None
    return f"{value.dtype.numpy()} {tuple(value.shape)}"
