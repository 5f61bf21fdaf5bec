"""From a checkpoint to actions: `load_policy` and the agent."""
