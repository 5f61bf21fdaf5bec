"""The source is laid out as docs/architecture.md says, and the light parts stay light."""

import ast
import graphlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

import paceline

SOURCE = Path(paceline.__file__).parent
PAGE = (Path(__file__).parents[1] / "docs/architecture.md").read_text()
# A policy's name becomes a class, and its config a model, only when they are asked for.
LATE_BINDINGS = {
    ("config.codec", "policies.registry"),
    ("config.module", "policies.module"),
    ("config.policy", "policies.processor"),
    ("policies.registry", "bridge.config"),
}


def table(heading, column):
    """The names in backticks in one column of the page's table, by row."""
    rows = PAGE[PAGE.index(heading) :].partition("\n\n")[0].splitlines()[2:]
    return [re.findall(r"`(\w+)`", row.split("|")[1 + column]) for row in rows]


def imported(node, in_functions=True):
    """Dotted names, but for those that only annotations need."""
    if isinstance(node, ast.ImportFrom):
        assert not node.level, "imports are absolute"
        yield from (f"{node.module}.{name.name}" for name in node.names)
    elif isinstance(node, ast.Import):
        yield from (name.name for name in node.names)
    elif isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING":
        return
    elif in_functions or not isinstance(node, ast.FunctionDef):
        for child in ast.iter_child_nodes(node):
            yield from imported(child, in_functions)


@pytest.fixture(scope="module")
def modules():
    names = {path: ".".join(path.relative_to(SOURCE).with_suffix("").parts) for path in SOURCE.rglob("*.py")}
    return {
        name.removesuffix(".__init__"): ast.parse(path.read_text())
        for path, name in names.items()
        if name not in ("__init__", "__main__")
    }


def edges(modules, in_functions=True):
    """(importer, imported), among our own modules."""
    return {
        (module, target if target in modules else target.rpartition(".")[0])
        for module, tree in modules.items()
        for name in imported(tree, in_functions)
        if name.partition(".")[0] == "paceline"
        for target in [name.removeprefix("paceline.")]
    }


def package(module):
    return module.partition(".")[0]


def test_imports_run_one_way(modules):
    row = {name: number for number, names in enumerate(table("| Package |", 0)) for name in names}
    assert row.keys() == set(map(package, modules))
    upward = {
        (module, target)
        for module, target in edges(modules)
        if package(module) != package(target) and row[package(target)] <= row[package(module)]
    }
    assert upward == LATE_BINDINGS
    assert not LATE_BINDINGS & edges(modules, in_functions=False)


def test_no_modules_need_each_other_to_load(modules):
    order = graphlib.TopologicalSorter()
    for module, target in edges(modules, in_functions=False):
        order.add(module, target)
    order.prepare()  # raises, naming the cycle


@pytest.mark.parametrize(("library", "home"), [("torch.distributed", "engine"), ("lerobot", "bridge")])
def test_one_package_alone_imports(modules, library, home):
    importers = {
        package(module)
        for module, tree in modules.items()
        if any(f"{name}.".startswith(f"{library}.") for name in imported(tree))
    }
    assert importers == {home}


def test_the_map_of_the_engine_has_each_file_once():
    files = {path.stem for path in SOURCE.glob("engine/*.py")} - {"__init__"}
    assert sorted(name for names in table("| Job | Files", 1) for name in names) == sorted(files)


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
