"""Matrix products through oneDNN. MKL, which PyTorch calls for them, leaves AVX-512 unused on AMD's processors.

PyTorch hands a product to oneDNN only if it may be rounded to bf16. oneDNN takes up that offer on AMX alone,
and elsewhere computes in fp32.
"""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache

import torch

_setting_lock = threading.RLock()  # the setting is the whole process's


def faster_products() -> AbstractContextManager[None]:
    return through_onednn() if onednn_is_faster() else nullcontext()


@cache
def onednn_is_faster() -> bool:
    cpu = torch.cpu.get_capabilities()
    is_slighted = cpu.get("avx512_f") and str(cpu.get("cpu_name")).startswith("AMD")
    return bool(is_slighted) and not cpu.get("amx_bf16") and _keeps_every_bit()


@contextmanager
def through_onednn() -> Iterator[None]:
    settings = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    with _setting_lock:
        before, settings.fp32_precision = settings.fp32_precision, "bf16"
        try:
            yield
        finally:
            settings.fp32_precision = before


def _keeps_every_bit() -> bool:
    """A later oneDNN may round where this one doesn't."""
    identity = torch.eye(256, dtype=torch.float32, device="cpu")
    values = torch.full_like(identity, 1 + 2**-23)
    with through_onednn():
        return torch.equal(values @ identity, values)
