"""The flags that only a GPU can show, through the real command."""

import pytest
import torch

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def usual_kernels():
    from paceline.device.selection import tune_kernels

    yield
    torch.use_deterministic_algorithms(False)
    tune_kernels(deterministic=False)


@pytest.mark.parametrize(
    ("flag", "expected"),
    [
        ("--seed=1", (False, True)),
        ("--cudnn_deterministic=true", (True, True)),
        ("--tf32=false", (False, False)),
    ],
)
def test_the_flags_choose_the_kernels(flag, expected, tmp_path):
    for name in ("av", "cloudpickle", "filelock", "huggingface_hub", "psutil", "pyarrow", "rich"):
        pytest.importorskip(
            name, reason="Paceline's dependencies aren't installed, so no whole run was tested"
        )
    from tests.data.synthetic import make_dataset
    from tests.training.support import around_steps, flags, run

    def look(_trainer):
        values = torch.full((256, 256), 1 + 2**-16, device="cuda")  # TF32 keeps 10 bits, and so makes these 1
        seen.append((torch.are_deterministic_algorithms_enabled(), float((values @ values)[0, 0]) == 256))

    seen, data = [], make_dataset(tmp_path / "data", cameras=(), env_state=True)
    run(flags(data, tmp_path / "run", "--steps=1", "--policy.device=cuda", flag), lambda: around_steps(look))
    if torch.cuda.get_device_capability() < (8, 0):
        expected = (expected[0], False)
    assert seen == [expected]
