"""`paceline demo`: demonstrations, training and evaluation on a built-in task."""
