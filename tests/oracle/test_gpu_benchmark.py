"""The GPU benchmark finds LeRobot and runs it, here on a CPU and at tiny size."""

import pytest

from tests.gpu.test_commands import TINY, python, rows


@pytest.mark.oracle
@pytest.mark.slow
def test_lerobot_is_the_baseline():
    kinds = ("act", "diffusion", "smolvla")
    variants = ("--paths=baseline", "--precisions", "no", "bf16", "--minutes=60")
    finished = python(*TINY, "--cases", *kinds, *variants, bare=False)
    assert finished.returncode == 0, finished.stderr
    found = rows(finished.stdout)
    assert set(found) == {(kind, "LeRobot", precision) for kind in kinds for precision in ("fp32", "bf16")}
    assert {len(cells) for cells in found.values()} == {6}
