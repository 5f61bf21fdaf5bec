"""A dataset's files, on disk or on the Hub."""
