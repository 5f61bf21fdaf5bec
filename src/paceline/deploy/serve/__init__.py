"""`paceline serve`: one policy, for the clients of openpi and of LeRobot."""
