#!/bin/bash
# The run of one_gpu.sh, started by accelerate, whose config sets the precision.
accelerate launch --config_file "$(dirname "$0")/accelerate/one_gpu.yaml" -m paceline train \
    --dataset.repo_id=lerobot/pusht \
    --policy.type=diffusion \
    --batch_size=64 \
    --output_dir=outputs/one_gpu_accelerate \
    "$@" &
launcher=$!

# With one process, accelerate passes no signal on, so the trainer is told directly to save and stop.
trap 'kill -TERM $(pgrep -P $launcher) 2>/dev/null || kill -TERM $launcher' TERM INT USR1
while kill -0 $launcher 2>/dev/null; do wait $launcher; done
wait $launcher
