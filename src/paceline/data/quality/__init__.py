"""Which demonstrations are good: finding the flaws, showing them, and training around them."""
