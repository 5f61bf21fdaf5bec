"""LeRobot's flags and config files, read and written."""
