"""`paceline export`: a policy as one ONNX file, from raw observations to actions."""

import tempfile
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from paceline.cli.checkpoint import CheckpointFlags, parse_with_checkpoint
from paceline.config.fields.properties import flag
from paceline.errors import UserError

_EXPORTABLE = ("act", "diffusion", "smolvla")
_AS_TRACED = {"device": "cpu", "dtype": "float32", "use_amp": False}


@dataclass
class ExportFlags(CheckpointFlags, prefix=""):
    """Usage: paceline export CHECKPOINT --output=FILE.onnx [--flag=value …]

    CHECKPOINT is a checkpoint, a run folder or a Hub id of ACT, Diffusion or SmolVLA.
    --policy.* flags replace its settings, as in --policy.num_inference_steps=10."""

    output: str = "policy.onnx"
    """The file to write."""
    task: str | None = None
    """SmolVLA's instruction, which becomes a part of the file. By default the dataset's, if it has only one."""
    target: str = flag("cpu", choices=("cpu", "gpu"))
    """cpu writes convolutions in forms that are faster there. gpu keeps ONNX's own. Either file runs on both."""


def run(argv: list[str]) -> None:
    flags, checkpoint = parse_with_checkpoint(ExportFlags, "export", argv)
    if not all(map(find_spec, ("onnx", "onnxruntime", "onnxscript"))):
        raise UserError("paceline export needs the ONNX packages. Run: pip install 'paceline[export]'")
    output = _writable(flags.output)
    for name, value in _AS_TRACED.items():
        if str(checkpoint.settings.get(name, value)).lower() != str(value).lower():
            raise UserError(
                f"An export is made on the CPU in float32, and runs anywhere. Leave out --policy.{name}."
            )
    if (kind := checkpoint.config().type) not in _EXPORTABLE:
        raise UserError(
            f"A policy of the type {kind} can't be exported; {', '.join(_EXPORTABLE)} can. "
            "`paceline serve` runs any policy for a robot."
        )
    from paceline.deploy.export.run import export_policy

    exported = export_policy(checkpoint.load(**_AS_TRACED), output, flags.task, flags.target)
    size = sum(file.stat().st_size for file in exported.files)
    print(f"Wrote {' and '.join(map(str, exported.files))} ({size / 1e6:,.1f} MB)")
    for name, shape in exported.inputs.items():
        print(f"input      {name}: {shape}")
    print(f"output     action: {exported.output}")
    print(f"check      within {exported.gap:.1e} of the checkpoint, in normalized units")
    print(f"latency    {1000 * exported.seconds:,.1f} ms a chunk in ONNX Runtime, on this machine's CPU")


def _writable(text: str) -> Path:
    output = Path(text).expanduser()
    if output.suffix != ".onnx" or output.is_dir():
        raise UserError(f"--output={text} is not the name of an ONNX file. Use --output=FILE.onnx.")
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=output.parent).close()
    except OSError as error:
        raise UserError(
            f"Can't write to {output.parent}: {error.strerror}. Choose another --output."
        ) from None
    return output
