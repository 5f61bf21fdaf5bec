"""Starting and supervising ranks, the launchers' variables, and Slurm. Nothing here imports torch."""
