"""One adapter for each kind of simulator. Nothing here imports torch."""
