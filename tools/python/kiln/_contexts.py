"""A module's contexts. Each serves one run at a time, so there is one for each of the runs at once."""

import ctypes
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from kiln import _abi
from kiln._errors import InputError, KilnError, OutOfMemoryError, UnavailableError
from kiln._watcher import ProgressFunction, Watcher

_ERRORS = {
    _abi.INVALID_ARGUMENT: InputError,
    _abi.INVALID_DATA: InputError,
    _abi.OUT_OF_MEMORY: OutOfMemoryError,
    _abi.UNAVAILABLE: UnavailableError,
}


class Context:
    def __init__(self, api: _abi.Api, options: _abi.Options, path: Path) -> None:
        self._api, self.handle, self._watcher = api, ctypes.c_void_p(), Watcher()
        try:
            self.check(api.create(options, self.handle), f"{path}: ")
        except KilnError:
            api.destroy(self.handle)
            raise

    def check(self, status: int, prefix: str = "") -> None:
        if status != _abi.OK:
            message = self._api.last_error(self.handle).decode(errors="replace")
            raise _ERRORS.get(status, KilnError)(prefix + message)

    def run(self, inputs: Any, outputs: Any, timings: Any, progress: ProgressFunction | None) -> None:
        watcher = self._watcher
        watcher.watch.progress, watcher.options.timings = progress, timings
        # Only the main thread handles signals, so the others need not stop for the GIL.
        if progress is not None or threading.current_thread() is threading.main_thread():
            options = watcher.options
        else:
            options = _abi.RunOptions(ctypes.sizeof(_abi.RunOptions), timings)
        try:
            status = self._api.run(self.handle, inputs, outputs, options)
        finally:
            watcher.watch.progress = None
            if watcher.watch.error is not None:
                self._watcher = Watcher()
        if watcher.watch.error is not None:
            raise watcher.watch.error
        self.check(status)


class Contexts:
    def __init__(self, api: _abi.Api, options: _abi.Options, path: Path) -> None:
        self._api, self._options, self._path = api, options, path
        self._idle: list[Context] = []
        self._is_closed = False
        self._thread = threading.local()
        self.after_fork()

    def after_fork(self) -> None:
        """A thread that was in a run is gone in the child. Its context is half used, and is left alone."""
        self._changed = threading.Condition(threading.Lock())
        self._borrowers: set[object] = set()

    @property
    def current(self) -> Context:
        context: Context = self._thread.context
        return context

    @contextmanager
    def borrow(self) -> Iterator[None]:
        """Makes one that is idle, or a new one, `current` for this thread."""
        borrower, context, outer = object(), None, getattr(self._thread, "context", None)
        try:
            with self._changed:
                if self._is_closed:
                    raise KilnError("the module is closed")
                self._borrowers.add(borrower)
                context = self._idle.pop() if self._idle else None
            if context is None:
                context = Context(self._api, self._options, self._path)
                self._options.verify = False  # The first has done that for all.
            self._thread.context = context
            yield
        finally:
            self._thread.context = outer
            with self._changed:
                self._idle += [context] if context is not None else []
                self._borrowers.discard(borrower)
                self._changed.notify_all()

    def drain(self) -> None:
        """Waits for the runs that have begun, and refuses new ones."""
        with self._changed:
            self._is_closed = True
            self._changed.wait_for(lambda: not self._borrowers)

    def destroy(self) -> None:
        while self._idle:
            self._api.destroy(self._idle.pop().handle)
