"""Settings, as plain dataclasses. Nothing here imports torch."""
