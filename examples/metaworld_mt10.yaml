# One small ACT for the ten tasks of Meta-World's MT10, from the 39 raw numbers and a one-hot task:
#
#     paceline record --env.type=metaworld --env.task=MT10 --env.obs_type=environment_state_agent_pos \
#         --dataset.num_episodes=100 --noise=0.2 --dataset.root=outputs/mt10_data
#     paceline train --config_path=examples/metaworld_mt10.yaml
#     paceline eval --policy.path=outputs/metaworld_mt10 --eval.n_videos=0
#
# Scored 96.4% success (95% interval 94.4 to 97.7) on those 50 episodes of each task, whose seeds start at 1000.
# Recording takes 2 minutes on one CPU thread, and training 7.
job_name: metaworld_mt10
output_dir: outputs/metaworld_mt10
dataset:
  root: outputs/mt10_data
policy:
  type: act
  chunk_size: 4
  n_action_steps: 2
  # A script has one style, so there is nothing for a latent to hold.
  use_vae: false
  pre_norm: true
  dim_model: 128
  n_heads: 4
  dim_feedforward: 256
  n_encoder_layers: 2
  dropout: 0
optimizer:
  type: muon
  lr: 0.003
  weight_decay: 0.05
scheduler:
  type: diffuser
  name: cosine
  num_warmup_steps: 100
global_batch_size: 256
steps: 4000
env:
  type: metaworld
  task: MT10
env_eval_freq: 0
