"""Scoring a policy: rollouts in a simulator, and the error on held-out episodes."""
