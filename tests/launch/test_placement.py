"""A rank's place, from launchers' variables."""

import pytest

from paceline.launch.placement import find_placement, lone_process_warning

SRUN = {
    "SLURM_JOB_ID": "77",
    "SLURM_STEP_ID": "0",
    "SLURM_NTASKS": "10",
    "SLURM_STEP_TASKS_PER_NODE": "4(x2),2",
    "SLURM_STEP_NODELIST": "gpu[09,11],other",
    "SLURM_PROCID": "9",
    "SLURM_NODEID": "2",
    "SLURM_LOCALID": "1",
}


def test_srun_alone_places_a_rank():
    placement = find_placement(SRUN)
    assert (placement.rank, placement.size, placement.local_rank, placement.local_size) == (9, 10, 1, 2)
    assert placement.address == "gpu09"
    assert find_placement(SRUN | {"RANK": "0", "WORLD_SIZE": "1"}).size == 1


@pytest.mark.parametrize("step", [{}, {"SLURM_STEP_ID": "4294967290"}])
def test_a_batch_script_or_allocation_shell_is_one_process(step):
    env = {name: value for name, value in SRUN.items() if name != "SLURM_STEP_ID"} | step
    assert find_placement(env).size == 1
    assert "Put srun before" in lone_process_warning(env)
    assert lone_process_warning({}) is None
