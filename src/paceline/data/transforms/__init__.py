"""Image transforms that treat a whole batch at once, each sample with parameters of its own."""
