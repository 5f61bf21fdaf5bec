"""Simulators, and the processes that step them. Nothing here imports torch."""
