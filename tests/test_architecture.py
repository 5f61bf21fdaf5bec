"""Imports run one way, and the light parts stay light."""

import ast
import subprocess
import sys
from pathlib import Path

import paceline

SOURCE = Path(paceline.__file__).parent
LAYERS = [
    {"errors", "features", "draws", "graphs", "cores"},
    {"config"},
    {"data", "policies"},
    {"compat"},
    {"eval", "tracking"},
    {"bridge"},
    {"engine"},
    {"demo", "slurm"},
    {"cli"},
]
LEVEL = {package: level for level, packages in enumerate(LAYERS) for package in packages}


def imported_on_load(path):
    for node in ast.parse(path.read_text()).body:
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{name.name}" for name in node.names)
        elif isinstance(node, ast.Import):
            yield from (name.name for name in node.names)


def test_imports_run_one_way():
    upward = []
    for path in SOURCE.glob("*/**/*.py"):
        package = path.relative_to(SOURCE).parts[0]
        others = {name.split(".")[1] for name in imported_on_load(path) if name.startswith("paceline.")}
        upward += [(path, other) for other in others - {package} if LEVEL[other] >= LEVEL[package]]
    assert upward == []


def test_the_launchers_process_imports_no_torch():
    program = (
        "import sys, paceline, paceline.cli.train as command; paceline.train; "
        "command.parse_train(['--policy.type=act', '--dataset.root=x']); sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


def test_every_public_name_exists_and_is_documented():
    manual = (Path(__file__).parents[1] / "docs/python.md").read_text()
    for name in paceline.__all__:
        assert getattr(paceline, name).__name__ == name
        assert f"`{name}" in manual
