#!/bin/bash
# The run of one_gpu.sh on two GPUs, started by accelerate in a Slurm job. From the repository's root:
#     sbatch examples/two_gpus_accelerate.sbatch [flags]
# `paceline slurm` writes a script that needs no accelerate, for any number of nodes.
#SBATCH --job-name=paceline
#SBATCH --nodes=1
#SBATCH --ntasks=1
#SBATCH --gres=gpu:2
#SBATCH --cpus-per-task=10
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

run=outputs/two_gpus
for flag; do [[ $flag == --output_dir=* ]] && run=${flag#*=}; done
resumed_from=$(readlink "$run/checkpoints/last")

# Jobs that share a node need ports of their own.
accelerate launch --config_file examples/accelerate/two_gpus.yaml \
    --main_process_port $((20000 + SLURM_JOB_ID % 10000)) -m paceline train \
    --dataset.repo_id=lerobot/pusht \
    --policy.type=diffusion \
    --global_batch_size=64 \
    --output_dir="$run" \
    "$@" &
launcher=$!

# Slurm signals this shell alone. accelerate would die of USR1, and on TERM kill ranks that take 30 s to save,
# so the ranks are told directly.
stop() { kill -USR1 $(pgrep -P $launcher) 2>/dev/null || kill -TERM $launcher; }
job() { squeue --noheader --jobs="$SLURM_JOB_ID" "$@"; }
warned=0
trap 'warned=1; stop' USR1 # the time limit is near
trap '[[ $(job --format=%r) == TimeLimit ]] || warned=0; stop' TERM
while kill -0 $launcher 2>/dev/null; do wait $launcher; done
wait $launcher && exit

# Before 24.05, Slurm doesn't requeue a preempted job that ends in its grace time.
if [[ $(job --states=RUNNING --Format=PreemptTime) == *[0-9]* ]] ||
    { ((warned)) && [[ $(readlink "$run/checkpoints/last") != "$resumed_from" ]]; }; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit 1
