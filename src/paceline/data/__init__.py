"""From LeRobot datasets to batches. Knows nothing of ranks or policies."""
