"""LeRobot's format: metadata, episodes and rows."""
