"""include/kiln/module.h through ctypes, for modules with one float32 input and output, on PyTorch tensors."""

import ctypes
import json
from ctypes import (
    CFUNCTYPE,
    c_char_p,
    c_int,
    c_int32,
    c_int64,
    c_uint8,
    c_uint16,
    c_uint32,
    c_uint64,
    c_void_p,
)
from pathlib import Path
from typing import Any

from torch import Tensor

ABI_VERSION = 1
UNAVAILABLE = 4
DLPACK_CPU, DLPACK_CUDA, DLPACK_FLOAT = 1, 2, 2


def struct(**fields: Any) -> Any:
    return type("Struct", (ctypes.Structure,), {"_fields_": list(fields.items())})


DLTensor = struct(
    data=c_void_p,
    device_type=c_int32,
    device_id=c_int32,
    ndim=c_int32,
    code=c_uint8,
    bits=c_uint8,
    lanes=c_uint16,
    shape=ctypes.POINTER(c_int64),
    strides=c_void_p,
    byte_offset=c_uint64,
)
Options = struct(size=c_uint32, threads=c_int32, device=c_int32, platform=c_int32, stream=c_void_p)
Timing = struct(start_ns=c_int64, duration_ns=c_int64, launches=c_int64)
RunOptions = struct(size=c_uint32, timings=ctypes.POINTER(Timing))
Api = struct(
    size=c_uint32,
    metadata=CFUNCTYPE(c_char_p),
    port_count=c_void_p,
    describe_port=c_void_p,
    describe_dim=c_void_p,
    operation_count=c_void_p,
    create=CFUNCTYPE(c_int, c_void_p, c_void_p),
    destroy=CFUNCTYPE(None, c_void_p),
    last_error=CFUNCTYPE(c_char_p, c_void_p),
    set_shapes=c_void_p,
    output_shape=c_void_p,
    run=CFUNCTYPE(c_int, c_void_p, c_void_p, c_void_p, c_void_p),
)


class KilnError(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def view_of(tensor: Tensor) -> Any:
    device = DLPACK_CUDA if tensor.is_cuda else DLPACK_CPU
    return DLTensor(
        tensor.data_ptr(), device, 0, tensor.ndim, DLPACK_FLOAT, 32, 1, (c_int64 * tensor.ndim)(*tensor.shape)
    )


class Module:
    """Bound to `x` and `y`, and to a CUDA stream unless that is None."""

    def __init__(self, path: Path, x: Tensor, y: Tensor, stream: int | None) -> None:
        entry_point = ctypes.CDLL(str(path)).kiln_module_api
        entry_point.restype = ctypes.POINTER(Api)
        self.api = entry_point(ABI_VERSION).contents
        self.kernels: list[dict[str, Any]] = json.loads(self.api.metadata())["kernels"]
        self.views = [ctypes.byref(view_of(tensor)) for tensor in (x, y)]
        self.options = Options(size=ctypes.sizeof(Options), stream=stream)
        self.context = c_void_p()

    def open(self) -> None:
        self.check(self.api.create(ctypes.byref(self.options), ctypes.byref(self.context)))

    def close(self) -> None:
        self.api.destroy(self.context)

    def check(self, status: int) -> None:
        if status != 0:
            raise KilnError(status, self.api.last_error(self.context).decode(errors="replace"))

    def run(self) -> None:
        self.check(self.api.run(self.context, *self.views, None))

    def profile(self) -> list[float]:
        """The milliseconds of each of `kernels`."""
        timings = (Timing * len(self.kernels))()
        options = RunOptions(ctypes.sizeof(RunOptions), timings)
        self.check(self.api.run(self.context, *self.views, ctypes.byref(options)))
        return [timing.duration_ns / 1e6 for timing in timings]
