"""The installed LeRobot's other policies, with their own code, on our engine. Only their use imports it."""
