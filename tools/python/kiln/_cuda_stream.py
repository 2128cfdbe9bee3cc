"""Keeps a tensor's memory from being reused while work that uses it is queued on the caller's CUDA stream.

An allocator such as PyTorch's hands out freed memory at once, which is safe only on the stream that it knows.
"""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import byref, c_int, c_void_p

from kiln._system import system

DEFAULT_STREAM = 1  # CU_STREAM_LEGACY. A module's own stream waits for this one.
_MOST_HELD_RUNS = 8


class CudaStream:
    """No call reports a failure. That of a stream is the module's to report, and it ends all queued work."""

    def __init__(self, handle: int, ordinal: int) -> None:
        self._driver = system.cuda_driver()
        self._handle, self._device, self._context = c_void_p(handle), c_int(), c_void_p()
        self._driver.cuDeviceGet(byref(self._device), ordinal)
        self._driver.cuDevicePrimaryCtxRetain(byref(self._context), self._device)
        self._lock = threading.RLock()  # Freeing one tensor may free another binding.
        self._held: list[object] = []
        self._captured: list[object] = []

    def tell_allocator(self, tensor: object) -> bool:
        """Returns whether the tensor's library has a way to be told of this stream."""
        torch = sys.modules.get("torch")
        if torch is None or not isinstance(tensor, torch.Tensor):
            return False
        if self._handle.value == DEFAULT_STREAM:
            tensor.record_stream(torch.cuda.default_stream(tensor.device))
        else:
            tensor.record_stream(torch.cuda.ExternalStream(self._handle.value, tensor.device))
        return True

    def hold(self, owners: object) -> None:
        """For the other libraries' tensors. Every few runs it waits for the stream, and lets them go."""
        if not self._context:
            return
        with self._entered():
            is_capturing = c_int()
            self._driver.cuStreamIsCapturing(self._handle, byref(is_capturing))
            # A graph of the caller's may be launched at any time.
            (self._captured if is_capturing else self._held).append(owners)
            if len(self._held) >= _MOST_HELD_RUNS:
                self._let_go()

    def close(self) -> None:
        with self._entered():
            self._let_go()
            self._captured.clear()
        self._driver.cuDevicePrimaryCtxRelease_v2(self._device)
        self._context.value = None

    def _let_go(self) -> None:
        if self._held:
            self._driver.cuStreamSynchronize(self._handle)
            self._held = []

    @contextmanager
    def _entered(self) -> Iterator[None]:
        with self._lock:
            self._driver.cuCtxPushCurrent_v2(self._context)
            try:
                yield
            finally:
                self._driver.cuCtxPopCurrent_v2(byref(c_void_p()))
