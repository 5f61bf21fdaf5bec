"""Speed-ups that must prove themselves where they run: `auto`, and `paceline tune`."""
