# Diffusion Policy on Push-T's keypoints, sized for two CPU cores:
#
#     paceline train --config_path=examples/pusht_keypoints.yaml
#     paceline eval --policy.path=outputs/pusht_keypoints --env.type=pusht --eval.n_episodes=500
#
# Add --dataset.root=FOLDER for a copy of the dataset that you already have.
#
# Scored 37.8% success (95% interval 33.7 to 42.1) and a mean best reward of 0.945 on those 500 episodes.
job_name: pusht_keypoints
output_dir: outputs/pusht_keypoints
dataset:
  repo_id: lerobot/pusht_keypoints
policy:
  type: diffusion
  horizon: 16
  n_action_steps: 8
  down_dims: [64, 128, 256]
  kernel_size: 3
  noise_scheduler_type: DDIM
  num_inference_steps: 10
optimizer:
  lr: 0.0015
ema:
  enable: true
global_batch_size: 64
steps: 9000
env:
  type: pusht
