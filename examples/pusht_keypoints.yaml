# Diffusion Policy on Push-T's keypoints, in 8 minutes on one CPU thread:
#
#     paceline train --config_path=examples/pusht_keypoints.yaml
#     paceline eval --policy.path=outputs/pusht_keypoints --eval.n_episodes=500
#
# Add --dataset.root=FOLDER for a copy of the dataset that you already have.
#
# Scored 69.4% success (95% interval 65.2 to 73.3) and a mean best reward of 0.928 on those 500 episodes, whose
# seeds start at 1000. The settings were chosen on seeds from 5000. LeRobot runs the checkpoint.
# docs/performance.md says what each ingredient is worth; smaller batches did better, in twice the time.
job_name: pusht_keypoints
output_dir: outputs/pusht_keypoints
dataset:
  repo_id: lerobot/pusht_keypoints
  state_noise: 0.035  # about 3.5 pixels
policy:
  type: diffusion
  use_relative_actions: true
  relative_exclude_joints: []
  loss_type: l1
  # The sampler's noise is then low for this policy, so it favours the likelier moves.
  training_noise_scale: 2
  n_obs_steps: 1
  horizon: 8
  n_action_steps: 4
  # The padding would teach it to stand still where a demonstration ends, which is short of success.
  do_mask_loss_for_padding: true
  drop_n_last_frames: 0
  down_dims: [64, 128]
  kernel_size: 3
  diffusion_step_embed_dim: 32
  prediction_type: sample
  noise_scheduler_type: DDIM
  num_inference_steps: 10
  normalization_mapping: {STATE: MIN_MAX, ENV: MIN_MAX, ACTION: MEAN_STD}
  clip_sample: false
  scheduler_warmup_steps: 100
optimizer:
  type: muon
  include_convolutions: true
  lr: 0.005
  weight_decay: 0.05
  betas: [0.9, 0.99]
ema:
  enable: true
global_batch_size: 256
steps: 3000
env:
  type: pusht
