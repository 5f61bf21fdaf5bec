#!/bin/bash
# Diffusion Policy on Push-T, on one GPU. Flags after the script's name override these.
# Run it again after an interruption, and it goes on where it stopped.
exec paceline train \
    --dataset.repo_id=lerobot/pusht \
    --policy.type=diffusion \
    --batch_size=64 \
    --output_dir=outputs/one_gpu \
    "$@"
