# ACT on ALOHA's cube transfer, for two GPUs:
#
#     paceline train --config_path=examples/aloha_transfer_cube.yaml
#
# Not reproduced with Paceline. Others report 74% success with these settings in LeRobot.
job_name: aloha_transfer_cube
output_dir: outputs/aloha_transfer_cube
dataset:
  repo_id: lerobot/aloha_sim_transfer_cube_human
policy:
  type: act
nproc: 2
batch_size: 8
steps: 50000
save_freq: 10000
env:
  type: aloha
  task: AlohaTransferCube-v0
env_eval_freq: 10000
eval:
  n_episodes: 50
