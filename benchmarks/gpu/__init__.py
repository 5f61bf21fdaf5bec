"""The GPU benchmark, and what it shares with tests/gpu. Only torch, transformers and numpy are needed."""
