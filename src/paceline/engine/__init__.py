"""Ranks, layouts, the training loop and checkpoints."""
