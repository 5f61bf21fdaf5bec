"""openpi's messages, which are MessagePack with arrays, and the token that goes with them."""

import itertools
import logging
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgpack
import numpy as np

from paceline.config.text import read_bytes
from paceline.errors import UserError

OURS = "paceline"
"""The key of all that Paceline adds to the protocol."""
VERSION = 1
TOKEN_VARIABLE = "PACELINE_TOKEN"

_MOST_ITEMS = 2048
_MOST_CONTAINERS = 512

SILENT = logging.Logger("websockets", logging.CRITICAL)
"""For the library, which would log the token among a handshake's headers, and a traceback for any port scan."""


def pack(message: dict[str, Any]) -> memoryview:
    """The packer's own buffer, which saves a copy of every image."""
    packer = msgpack.Packer(default=_record, autoreset=False)
    packer.pack(message)
    return packer.getbuffer()


def unpack(data: bytes, revive: Callable[[dict[Any, Any]], Any] | None = None) -> dict[Any, Any]:
    """`revive` turns the maps that stand for arrays into those.

    The limits keep a few bytes from becoming millions of objects, which would hold up every other client.
    """
    containers = itertools.count(1)

    def counted(container: Any) -> Any:
        if next(containers) > _MOST_CONTAINERS:
            raise ValueError(f"it has more than {_MOST_CONTAINERS} lists and maps")
        return container

    try:
        message = msgpack.unpackb(
            data,
            list_hook=counted,
            object_hook=lambda record: (revive or _revive)(counted(record)),
            max_array_len=_MOST_ITEMS,
            max_map_len=_MOST_ITEMS,
            max_ext_len=0,
        )
    except (ValueError, TypeError, KeyError, OverflowError) as error:
        cause = f"{type(error).__name__}: {error}"[:200]
        raise UserError(f"The message is malformed ({cause}). Send a MessagePack map of arrays.") from None
    if not isinstance(message, dict):
        raise UserError(f"The message is a {type(message).__name__}. Send a MessagePack map of arrays.")
    return message


def to_array(data: Any, dtype: Any, shape: Any) -> np.ndarray:
    """Read-only. Only numbers pass: the bytes of an array of objects would be taken for addresses."""
    if not isinstance(shape, list) or any(type(size) is not int or size < 0 for size in shape):
        raise ValueError("an array's shape must be a list of sizes")
    return np.frombuffer(data, _number_type(dtype)).reshape(shape)


def _number_type(name: Any) -> np.dtype:
    if not isinstance(name, str) or not re.fullmatch(r"[<>|=]?[biuf][1248]|bool|(u?int|float)\d\d?", name):
        raise ValueError("an array must hold plain numbers")
    return np.dtype(name)


def _revive(record: dict[Any, Any]) -> Any:
    if b"__ndarray__" in record:
        return to_array(record[b"data"], record[b"dtype"], record[b"shape"])
    # A NumPy scalar travels as the Python one, which will do.
    return record[b"data"] if b"__npgeneric__" in record else record


def _record(value: Any) -> Any:
    if isinstance(value, np.generic) or (isinstance(value, np.ndarray) and value.dtype.kind == "U"):
        return value.tolist()
    if not isinstance(value, np.ndarray) or value.dtype.kind not in "biuf":
        raise UserError(f"An observation holds arrays of numbers, and text. This is neither: {value!r:.80}")
    data = value.reshape(-1).view(np.uint8).data if value.flags.c_contiguous else value.tobytes()
    return {b"__ndarray__": True, b"data": data, b"dtype": value.dtype.str, b"shape": value.shape}


def find_token(given: str | None = None, file: str | None = None) -> str | None:
    """Neither source shows in a process listing or a saved config, and no message repeats it."""
    if file is not None:
        given = read_bytes(Path(file).expanduser(), 2**20).decode("utf-8-sig", "replace")
    elif not (given := given or os.environ.get(TOKEN_VARIABLE)):
        return None
    if not re.fullmatch(r"[!-9;-~]{16,256}", token := given.strip()):
        raise UserError(
            f"{f'The token in {file}' if file else 'The token'} must be one line of 16 to 256 ASCII characters, "
            "with no space or colon, saved as UTF-8. Make one with: openssl rand -hex 24"
        )
    return token
