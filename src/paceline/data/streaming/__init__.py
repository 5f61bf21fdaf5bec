"""Training from the Hub on more data than the disk holds. The rows stay in memory; cameras' files come and go."""
