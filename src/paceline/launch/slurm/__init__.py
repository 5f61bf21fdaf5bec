"""Batch scripts that train, save before the time limit and requeue themselves."""
