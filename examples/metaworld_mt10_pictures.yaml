# The same ten tasks from 64×64 pictures, the hand's state and a one-hot task:
#
#     paceline record --env.type=metaworld --env.task=MT10 --env.obs_type=pixels_task \
#         --env.observation_height=64 --env.observation_width=64 --env.kwargs='{fast_render: true}' \
#         --dataset.num_episodes=20 --noise=0.2 --dataset.root=outputs/mt10_pictures_data
#     paceline train --config_path=examples/metaworld_mt10_pictures.yaml
#     paceline eval --policy.path=outputs/metaworld_mt10_pictures --eval.n_episodes=10 --eval.n_videos=0
#
# Scored 65% success (95% interval 55 to 74) on those 10 episodes of each task. It is a first attempt, not tuned.
# Recording takes 4 minutes on one CPU thread, and training 14.
job_name: metaworld_mt10_pictures
output_dir: outputs/metaworld_mt10_pictures
dataset:
  root: outputs/mt10_pictures_data
policy:
  type: act
  chunk_size: 4
  n_action_steps: 4
  # A script has one style, so there is nothing for a latent to hold.
  use_vae: false
  pre_norm: true
  dim_model: 128
  n_heads: 4
  dim_feedforward: 256
  n_encoder_layers: 2
  dropout: 0
  optimizer_lr_backbone: 0.0001
optimizer:
  type: muon
  lr: 0.001
  weight_decay: 0.05
scheduler:
  type: diffuser
  name: cosine
  num_warmup_steps: 100
global_batch_size: 32
steps: 1500
env:
  type: metaworld
  task: MT10
  obs_type: pixels_task
  observation_height: 64
  observation_width: 64
  kwargs: {fast_render: true}
env_eval_freq: 0
