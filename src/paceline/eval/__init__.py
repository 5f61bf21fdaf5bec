"""Simulators, rollouts and held-out error. Knows nothing of ranks."""
