"""Single-device policies. Knows nothing of ranks or datasets."""
