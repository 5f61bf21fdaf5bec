"""The only place that knows LeRobot's flag aliases, config files and weight names."""
