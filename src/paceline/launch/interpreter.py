"""Settings for a process that is ours alone. The Python API leaves its caller's interpreter as it is."""

import atexit
import gc


def calm_garbage_collector() -> None:
    """Importing torch makes millions of lasting objects, which the collector would walk again and again."""
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
