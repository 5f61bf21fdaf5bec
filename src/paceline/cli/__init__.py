"""The commands: a thin file for each."""
