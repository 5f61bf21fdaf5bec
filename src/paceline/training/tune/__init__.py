"""`paceline tune`: the trials of `speedups` in full, and tests of the installation."""
