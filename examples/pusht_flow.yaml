# A recipe for Push-T's keypoints: a flow-matching MLP that trains in minutes on a CPU. From the clone:
#
#     paceline train --config_path=examples/pusht_flow.yaml
#     paceline eval --policy.path=outputs/pusht_flow --trust_remote_code=true --eval.n_episodes=500
#
# Add --dataset.root=FOLDER for a copy of the dataset that you already have.
#
# Scored 80.2% success (95% interval 76.5 to 83.5) and a mean best reward of 0.948 on those 500 episodes, whose
# seeds start at 1000. The settings were chosen on seeds from 5000. LeRobot can't load this policy, and its
# features suit this task alone: pusht_keypoints.yaml is the recipe for Diffusion Policy.
job_name: pusht_flow
output_dir: outputs/pusht_flow
dataset:
  repo_id: lerobot/pusht_keypoints
policy:
  type: examples.pusht_flow:PushTFlowConfig
optimizer:
  type: muon
  lr: 0.003
  weight_decay: 0.05
scheduler:
  type: diffuser
  name: cosine
  num_warmup_steps: 200
ema:
  enable: true
global_batch_size: 512
steps: 6000
env:
  type: pusht
