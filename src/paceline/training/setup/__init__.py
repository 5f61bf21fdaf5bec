"""What a run starts from: its model, its first weights, or its own checkpoint."""
