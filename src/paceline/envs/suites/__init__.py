"""The benchmarks with many tasks, played as LeRobot 0.7.1 plays them."""
