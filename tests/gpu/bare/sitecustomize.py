"""On the PYTHONPATH, this leaves our code no library but those that a bare GPU machine has."""

import builtins
import sys

OURS = {"paceline", "benchmarks", "tests", "__main__"}
ALLOWED = {"torch", "torchvision", "transformers", "safetensors", "numpy", "pytest", "_pytest"}
# Those libraries bring others, such as filelock and yaml, which they alone may import. None brings these.
sys.modules.update(dict.fromkeys(["pyarrow", "av", "psutil", "hypothesis", "lerobot", "accelerate", "peft"]))
_import = builtins.__import__


def _checked_import(name, globals=None, locals=None, fromlist=(), level=0):
    importer, library = (globals or {}).get("__name__") or "", name.partition(".")[0]
    is_ours = importer.partition(".")[0] in OURS
    if is_ours and not level and library not in OURS | ALLOWED | sys.stdlib_module_names:
        raise ModuleNotFoundError(f"{importer} imports {library}, which a bare machine lacks", name=library)
    return _import(name, globals, locals, fromlist, level)


builtins.__import__ = _checked_import
