"""Keeps tensors alive while work that uses them is queued on the caller's CUDA stream.

An allocator such as PyTorch's hands out freed memory at once, which is safe only on the stream that it knows.
"""

import ctypes
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import byref, c_float, c_int, c_void_p

_NOT_READY = 600


class CudaStream:
    """No call reports a failure. That of a stream is the module's to report, and it ends all queued work."""

    def __init__(self, handle: int, ordinal: int) -> None:
        self._driver = ctypes.CDLL("libcuda.so.1")
        self._handle, self._device, self._context = c_void_p(handle), c_int(), c_void_p()
        self._driver.cuDeviceGet(byref(self._device), ordinal)
        self._driver.cuDevicePrimaryCtxRetain(byref(self._context), self._device)
        self._lock = threading.RLock()  # Freeing one tensor may free another binding.
        self._queued: deque[tuple[c_void_p, object]] = deque()
        self._captured: list[object] = []

    def hold(self, owners: object) -> None:
        """Until the work that is queued now has run, as a later call or `close` finds."""
        if not self._context:
            return
        with self._entered():
            is_capturing, event = c_int(), c_void_p()
            self._driver.cuStreamIsCapturing(self._handle, byref(is_capturing))
            if is_capturing:  # The caller's graph may be launched at any time.
                self._captured.append(owners)
                return
            self._drop_finished()
            self._driver.cuEventCreate(byref(event), 0)
            self._driver.cuEventRecordWithFlags(event, self._handle, 0)
            self._queued.append((event, owners))

    def close(self) -> None:
        with self._entered():
            self._driver.cuStreamSynchronize(self._handle)
            self._drop_finished()
            self._captured.clear()
        self._driver.cuDevicePrimaryCtxRelease_v2(self._device)
        self._context.value = None

    def _drop_finished(self) -> None:
        while self._queued and self._has_happened(self._queued[0][0]):
            self._driver.cuEventDestroy_v2(self._queued.popleft()[0])

    def _has_happened(self, event: c_void_p) -> bool:
        return bool(self._driver.cuEventElapsedTime(byref(c_float()), event, event) != _NOT_READY)

    @contextmanager
    def _entered(self) -> Iterator[None]:
        with self._lock:
            self._driver.cuCtxPushCurrent_v2(self._context)
            try:
                yield
            finally:
                self._driver.cuCtxPopCurrent_v2(byref(c_void_p()))
