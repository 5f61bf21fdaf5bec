"""Run folders and the stored format."""
