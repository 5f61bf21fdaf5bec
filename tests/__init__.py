"""A package, because a dependency installs a stray top-level `tests` that would shadow a namespace."""
