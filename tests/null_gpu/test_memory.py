"""All of pi0.5 trains on one 48 GB GPU. The mock's memory is torch's own, without cuDNN's workspaces."""

import gc
import re

import pytest
import torch

from benchmarks.gpu.cases import CASES
from paceline.data.cache.resident_frames import spare_bytes
from paceline.errors import UserError
from tests.null_gpu.support import EAGER

pytestmark = pytest.mark.null_gpu

ROOM = 46.5e9
"""The smallest card of that name, the L40S, shows 47.7 GB, of which CUDA itself takes some."""


@pytest.fixture
def small_gpu():
    def release():
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()

    torch.cuda.set_per_process_memory_fraction(ROOM / torch.cuda.get_device_properties().total_memory)
    yield release
    release()
    torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.mark.slow
def test_the_flags_that_its_error_names_make_pi05_fit(small_gpu, tmp_path):
    from benchmarks.gpu import real_run

    def train(*flags):
        small_gpu()
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(real_run, "WARM_UP_STEPS", 2)
            return real_run.run_for(CASES["pi05"], tmp_path, 0, lambda _: None, *EAGER, *flags)

    with pytest.raises(UserError, match="Out of memory") as error:
        train()
    (flags,) = re.findall(r"  (.*)  \(fits all of pi0 or pi0.5 in 48 GB\)", str(error.value))
    del error  # its traceback holds the model
    for batch in ("--batch_size=8", "--batch_size=32", "--batch_size=8 --global_batch_size=16"):
        peak_gb = train(*flags.split(), *batch.split())["peak_memory_gb"]
        print(f"{batch}: {peak_gb:.1f} GB in use, {torch.cuda.max_memory_reserved() / 1e9:.1f} GB reserved")
        assert 12 * 3.2 < peak_gb < ROOM / 1e9


def test_frames_leave_evaluation_as_much_as_a_graph_keeps(small_gpu):
    small_gpu()
    device = torch.device("cuda", 0)
    torch.empty(2**32, dtype=torch.uint8, device=device)  # which stays reserved, as a step's activations do
    eager, graphed = (spare_bytes(device, 0, graphs) for graphs in (False, True))
    assert eager - graphed == pytest.approx(2**31, rel=0.05)
