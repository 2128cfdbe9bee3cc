"""ONNX Runtime through its C library, which, unlike its Python package, works under any Python."""

import ctypes
from ctypes import POINTER, byref, c_char_p, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

# Places in `struct OrtApi`, which only ever grows at its end.
FUNCTIONS = {
    "GetErrorMessage": 2,
    "CreateEnv": 3,
    "DisableTelemetryEvents": 6,
    "CreateSession": 7,
    "Run": 9,
    "CreateSessionOptions": 10,
    "SetIntraOpNumThreads": 24,
    "CreateTensorWithDataAsOrtValue": 49,
    "CreateCpuMemoryInfo": 69,
}
API_VERSION, LOG_ERRORS, FLOAT = 1, 3, 1


class Session:
    """Runs a model from the NumPy array `x` into `y`. It lasts until the process ends."""

    def __init__(self, library: Path, model: Path, threads: int, x: Any, y: Any) -> None:
        api_base = ctypes.CDLL(str(library)).OrtGetApiBase
        api_base.restype = POINTER(ctypes.CFUNCTYPE(POINTER(c_void_p), ctypes.c_uint32))
        self._api = api_base()[0](API_VERSION)
        environment = self._create("CreateEnv", LOG_ERRORS, b"kiln")
        self._call("DisableTelemetryEvents", environment)
        options = self._create("CreateSessionOptions")
        self._call("SetIntraOpNumThreads", options, threads)
        self._session = self._create("CreateSession", environment, bytes(model), options)
        self._x, self._y = self._view(x), self._view(y)

    def run(self) -> None:
        one = c_size_t(1)
        inputs, outputs = byref(c_char_p(b"input")), byref(c_char_p(b"output"))
        self._call("Run", self._session, None, inputs, byref(self._x), one, outputs, one, byref(self._y))

    def _function(self, name: str, result: Any) -> Any:
        return ctypes.CFUNCTYPE(result)(self._api[FUNCTIONS[name]])

    def _call(self, name: str, *arguments: object) -> None:
        if status := self._function(name, c_void_p)(*arguments):
            raise RuntimeError(self._function("GetErrorMessage", c_char_p)(c_void_p(status)).decode())

    def _create(self, name: str, *arguments: object) -> c_void_p:
        handle = c_void_p()
        self._call(name, *arguments, byref(handle))
        return handle

    def _view(self, array: Any) -> c_void_p:
        data = c_void_p(array.ctypes.data), c_size_t(array.nbytes)
        shape = (c_int64 * array.ndim)(*array.shape), c_size_t(array.ndim)
        place = self._create("CreateCpuMemoryInfo", 0, 0)
        return self._create("CreateTensorWithDataAsOrtValue", place, *data, *shape, FLOAT)
