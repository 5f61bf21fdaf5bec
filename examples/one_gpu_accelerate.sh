#!/bin/bash
# The run of one_gpu.sh, started by accelerate, whose config sets the precision.
exec accelerate launch --config_file "$(dirname "$0")/accelerate/one_gpu.yaml" -m paceline train \
    --dataset.repo_id=lerobot/pusht \
    --policy.type=diffusion \
    --batch_size=64 \
    --output_dir=outputs/one_gpu_accelerate \
    "$@"
