"""The frames of each camera: where they lie in its files, and how they are read or cached."""
