"""Speed-ups that must prove themselves where they run: their trials, and the choice that `auto` makes."""
