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

# USR1 announces the time limit, and would kill accelerate. TERM it passes on, and gives the ranks 30 s to save.
stop() {
    kill -TERM $launcher
    wait $launcher
}
requeue_if_saved() {
    [[ $(readlink "$run/checkpoints/last") != "$resumed_from" ]] && scontrol requeue "$SLURM_JOB_ID"
}
trap 'stop; requeue_if_saved' USR1
trap stop TERM
wait $launcher
