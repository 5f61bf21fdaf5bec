"""The rules of the layout that import-linter can't hold. Its contracts are in pyproject.toml."""

import ast
import subprocess
import sys
from pathlib import Path

import paceline

SOURCE = Path(paceline.__file__).parent
MOST_MODULES = 16  # split a folder at about 16


def imported(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{name.name}" for name in node.names)
        elif isinstance(node, ast.Import):
            yield from (name.name for name in node.names)


def loads_torch(program):
    finished = subprocess.run(
        [sys.executable, "-c", f"{program}; import sys; print('torch' in sys.modules)"],
        stdout=subprocess.PIPE,
        check=True,
    )
    return finished.stdout.split()[-1] != b"False"


def test_only_two_packages_import_torch_distributed():
    """To import-linter, every part of another library is that library."""
    importers = {
        path.relative_to(SOURCE).parts[0]
        for path in SOURCE.rglob("*.py")
        if any(f"{name}.".startswith("torch.distributed.") for name in imported(path))
    }
    assert importers - {"training"} == {"distributed"}


def test_the_launchers_process_imports_no_torch():
    assert not loads_torch(
        "import paceline, paceline.cli.train as command; paceline.train; "
        "command.parse_train(['--policy.type=act', '--dataset.root=x'])"
    )


def test_a_simulators_process_imports_no_torch():
    modules = [f"paceline.envs.{path.stem}" for path in SOURCE.glob("envs/[!_]*.py")]
    assert not loads_torch(f"import {', '.join(modules)}")


def test_no_folder_is_crowded():
    sizes = {init.parent: len(list(init.parent.glob("[!_]*.py"))) for init in SOURCE.rglob("__init__.py")}
    assert max(sizes.values()) <= MOST_MODULES, max(sizes, key=sizes.get)


def test_no_module_hides_a_public_name():
    """Importing a `paceline/train/` would replace the function `paceline.train`."""
    assert {"train", "evaluate"} <= set(paceline.__all__)
    assert not {path.stem for path in SOURCE.iterdir()} & set(paceline.__all__)


def test_every_public_name_exists_and_is_documented():
    manual = (Path(__file__).parents[1] / "docs/python.md").read_text()
    for name in paceline.__all__:
        assert getattr(paceline, name).__name__ == name
        assert f"`{name}" in manual
