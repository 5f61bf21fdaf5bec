"""Which GPU a simulator renders on, and in which OpenGL context."""

import ctypes
import functools
import os
import sys
from collections.abc import Callable
from ctypes import byref, c_char_p, c_int, c_uint, c_void_p
from typing import Any, ClassVar

_GPU = "PACELINE_RENDER_GPU"
_EGL_DEVICE_UUID_EXT, _EGL_CUDA_DEVICE_NV = 0x335C, 0x323A
_MOST_DEVICES = 64


def render_on(uuid: str, cuda_index: int) -> None:
    """Name the GPU for simulators that open later, here or in a child. Otherwise all ranks take the first."""
    os.environ[_GPU] = f"{uuid.replace('-', '')} {cuda_index}"


def select_egl_device() -> None:
    """EGL numbers GPUs in an order of its own, so it is asked, in the process that is going to render."""
    if _GPU not in os.environ or "MUJOCO_EGL_DEVICE_ID" in os.environ:
        return
    uuid, cuda_index = os.environ[_GPU].split()
    devices = _egl_devices()
    # Older drivers give no UUID.
    found = [number for number, (own, _) in enumerate(devices) if own == uuid]
    found += [number for number, (_, own) in enumerate(devices) if own == int(cuda_index)]
    if found:
        os.environ["MUJOCO_EGL_DEVICE_ID"] = str(found[0])


def _egl_devices() -> list[tuple[str, int]]:
    """The UUID and the CUDA index of each, in EGL's order; zeros and -1 where the driver doesn't say."""
    try:
        find = ctypes.CDLL("libEGL.so.1").eglGetProcAddress
    except OSError:
        return []
    find.restype, find.argtypes = c_void_p, [c_char_p]

    def extension(name: bytes, *types: Any) -> Callable[..., object]:
        address = find(name)
        return ctypes.CFUNCTYPE(c_uint, *types)(address) if address else lambda *_: False

    list_devices = extension(b"eglQueryDevicesEXT", c_int, c_void_p, c_void_p)
    read_bytes = extension(b"eglQueryDeviceBinaryEXT", c_void_p, c_int, c_int, c_void_p, c_void_p)
    read_number = extension(b"eglQueryDeviceAttribEXT", c_void_p, c_int, c_void_p)
    handles, count = (c_void_p * _MOST_DEVICES)(), c_int()
    list_devices(_MOST_DEVICES, handles, byref(count))
    devices = []
    for handle in handles[: count.value]:
        uuid, index = ctypes.create_string_buffer(16), ctypes.c_ssize_t()
        read_bytes(handle, _EGL_DEVICE_UUID_EXT, len(uuid), uuid, byref(c_int()))
        has_index = read_number(handle, _EGL_CUDA_DEVICE_NV, byref(index))
        devices.append((uuid.raw.hex(), index.value if has_index else -1))
    return devices


class OwnContext:
    """Gives an environment back the context that it left current, as if it had the process to itself.

    Many make theirs current only once, and then draw with the textures of whichever came last (Gymnasium#736).
    """

    _holder: ClassVar["OwnContext | None"] = None

    def __init__(self) -> None:
        self._left: tuple[Any, ...] = ()

    def restore(self) -> None:
        if rendering := sys.modules.get("gymnasium.envs.mujoco.mujoco_rendering"):
            mend_viewer(rendering.OffScreenViewer)
        holder, OwnContext._holder = OwnContext._holder, self
        egl = sys.modules.get("OpenGL.EGL")
        if holder is self or egl is None:
            return
        if holder is not None and (context := egl.eglGetCurrentContext()):
            surfaces = map(egl.eglGetCurrentSurface, (egl.EGL_DRAW, egl.EGL_READ))
            holder._left = (egl.eglGetCurrentDisplay(), *surfaces, context)
            egl.eglMakeCurrent(holder._left[0], egl.EGL_NO_SURFACE, egl.EGL_NO_SURFACE, egl.EGL_NO_CONTEXT)
        if self._left:
            egl.eglMakeCurrent(*self._left)
            self._left = ()


@functools.cache
def mend_viewer(viewer_class: Any) -> None:
    """Gymnasium's viewer then keeps to its own context, under GLFW and OSMesa too."""
    render = viewer_class.render

    def render_in_own_context(viewer: Any, *arguments: Any, **keywords: Any) -> Any:
        viewer.make_context_current()
        return render(viewer, *arguments, **keywords)

    def close(viewer: Any) -> None:
        # Its own `close` ends GLFW for all, and leaves `con` to delete another context's buffers when collected.
        if vars(viewer).get("con") is not None:
            viewer.make_context_current()
            viewer.con.free()
            viewer.con = None
        viewer.free()

    viewer_class.render, viewer_class.close = render_in_own_context, close
