"""The batch script: one task for each rank, a save before the time limit, and a requeue after it."""

import re
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

from paceline.config.train import TrainConfig
from paceline.errors import UserError
from paceline.launch.slurm.config import SlurmConfig

_BODY = r"""
last_checkpoint() { readlink "$run/checkpoints/last"; }
resumed_from=$(last_checkpoint)

# Under proctrack/cgroup, Slurm signals this shell and none of its children.
# A rank that fails ends the step at once. One that has merely stopped on a signal (138 or 143) must
# not, since rank 0 may still be writing the checkpoint: so only rank 0 reports that.
task='
    "$@" &
    rank=$!
    trap "kill -USR1 $rank 2>/dev/null" USR1
    trap "kill -TERM $rank 2>/dev/null" TERM INT HUP
    while kill -0 $rank 2>/dev/null; do wait $rank; done
    wait $rank
    status=$?
    if ((SLURM_PROCID > 0 && (status == 138 || status == 143))); then exit 0; fi
    exit $status
'
srun --kill-on-bad-exit=1 --cpus-per-task="$SLURM_CPUS_PER_TASK" bash -c "$task" paceline "${train[@]}" &
step=$!

out_of_time=0
requeued=0
requeue() {
    ((requeued++)) || scontrol requeue "$SLURM_JOB_ID"
}
requeue_if_saved() {
    if [[ $(last_checkpoint) != "$resumed_from" ]]; then requeue; fi
}
in_grace_time() {
    [[ $(squeue --noheader --jobs="$SLURM_JOB_ID" --states=RUNNING --Format=PreemptTime) == *[0-9]* ]]
}
on_term() {
    if [[ $(squeue --noheader --jobs="$SLURM_JOB_ID" --format=%r) == TimeLimit ]]; then
        echo "The time limit came before the save had ended. Raise --slurm.save_seconds." >&2
        out_of_time=1
        requeue_if_saved # at once if it can, since this shell may not outlive the ranks
    else
        out_of_time=0 # scancel; or a preemption whose grace time is over, which Slurm requeues
    fi
}
# USR1 announces the time limit.
trap 'out_of_time=1; kill -USR1 $step' USR1
trap on_term TERM
while kill -0 $step 2>/dev/null; do wait $step; done
wait $step
status=$?

if ((status != 0)) && in_grace_time; then
    requeue # before 24.05, Slurm takes a job that ends in its grace time to be over
elif ((status != 0 && out_of_time)); then
    requeue_if_saved
    ((requeued)) || echo "No checkpoint was saved in this attempt, so the job is not requeued." \
        "Raise --slurm.time or --slurm.save_seconds." >&2
fi
exit $status
"""


def batch_script(slurm: SlurmConfig, train: TrainConfig, train_flags: Sequence[str]) -> str:
    """`train` is what `train_flags` mean in the current folder, which is where the job runs them."""
    run_dir = run_folder(train)
    options = {
        "job-name": train.job_name or run_dir.name,
        "nodes": slurm.nodes,
        "ntasks-per-node": slurm.tasks_per_node,
        "gres": f"gpu:{slurm.gpus_per_node}" if slurm.gpus_per_node else None,
        "cpus-per-task": slurm.cpus_per_rank or train.num_workers + 1,
        "time": slurm.time,
        "partition": slurm.partition,
        "account": slurm.account,
        "output": str(run_dir).replace("%", "%%") + "/logs/slurm-%j.log",
        "open-mode": "append",
        "signal": f"B:USR1@{slurm.save_seconds}",
    }
    directives = [f"--{name}={value}" for name, value in options.items() if value is not None]
    lines = [
        "#!/bin/bash",
        *(f"#SBATCH {_quote_directive(option)}" for option in (*directives, "--requeue", *slurm.options)),
        "",
        f"cd {shlex.quote(str(Path.cwd()))} || exit",
        f"run={shlex.quote(str(run_dir))}",
        "train=(",
        f"    {shlex.quote(sys.executable)} -m paceline train",
        *(f"    {shlex.quote(word)}" for word in train_flags),
        ")",
    ]
    return "\n".join(lines) + "\n" + _BODY


def run_folder(train: TrainConfig) -> Path:
    """Refuses the settings under which a requeued job would not go on where it stopped."""
    if train.output_dir is None:
        raise UserError("A requeued job finds its checkpoints in --output_dir. Add --output_dir=DIR.")
    if not train.save_checkpoint:
        raise UserError(
            "A job can't outlast its time limit without saving. Leave out --save_checkpoint=false."
        )
    if train.nproc > 1 or train.max_restarts:
        raise UserError(
            "srun starts the ranks. Use --slurm.gpus_per_node in place of --nproc, and no --max_restarts."
        )
    run_dir = Path(train.output_dir).expanduser().absolute()
    if "\\" in str(run_dir):
        raise UserError(f"Slurm can't write its log to {run_dir}. Choose an --output_dir with no backslash.")
    return run_dir


def _quote_directive(option: str) -> str:
    """sbatch, not the shell, reads these lines: a backslash escapes, and nothing is expanded."""
    if not option.isprintable():
        raise UserError(
            f"{option!r} can't go on an #SBATCH line. Take the line break or control character out."
        )
    name, equals, value = option.partition("=")
    if re.fullmatch(r"[\w@%:,./+-]*", value):
        return option
    escaped = re.sub(r'["\\]', r"\\\g<0>", value)
    return f'{name}{equals}"{escaped}"'
