import ctypes
import itertools
import os
import platform
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

NAME = "Linux"

_loads = itertools.count()


def processor() -> str:
    return platform.machine()


def load_library(path: Path) -> ctypes.CDLL:
    """For a name that it has seen, the loader returns the old library, even if the file has been replaced."""
    detour = "".join("./" if bit == "1" else "/" for bit in f"{next(_loads):b}")
    return ctypes.CDLL(f"{path.absolute().parent}/{detour}{path.name}")


def unload_library(library: ctypes.CDLL) -> None:
    ctypes.CDLL(None).dlclose(ctypes.c_void_p(library._handle))


def cuda_driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def call_after_fork(function: Callable[[], None]) -> None:
    os.register_at_fork(after_in_child=function)


@contextmanager
def temporary_file(contents: bytes) -> Iterator[Path]:
    """It has no name, so a process that is killed leaves nothing behind."""
    with tempfile.TemporaryFile() as file:
        file.write(contents)
        file.flush()
        del contents
        yield Path(f"/proc/self/fd/{file.fileno()}")
