import ctypes
import sysconfig
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

NAME = "Windows"

_SEARCH_SYSTEM32 = 0x800


def processor() -> str:
    """That of this Python, which may be emulated."""
    return sysconfig.get_platform().removeprefix("win-").replace("amd64", "x86_64")


def load_library(path: Path) -> ctypes.CDLL:
    # The loader adds ".dll" to a name with no dot. Given no mode, ctypes would drop the final one.
    return ctypes.CDLL(f"{path.absolute()}{'' if path.suffix else '.'}", winmode=_SEARCH_SYSTEM32)


def unload_library(library: ctypes.CDLL) -> None:
    ctypes.CDLL("kernel32.dll").FreeLibrary(ctypes.c_void_p(library._handle))


def cuda_driver() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll", winmode=_SEARCH_SYSTEM32)


def call_after_fork(function: Callable[[], None]) -> None:
    """Windows has no fork."""


@contextmanager
def temporary_file(contents: bytes) -> Iterator[Path]:
    """A DLL that is still loaded when the process ends cannot be removed."""
    with tempfile.TemporaryDirectory(prefix="kiln-", ignore_cleanup_errors=True) as folder:
        path = Path(folder, "module")
        path.write_bytes(contents)
        del contents
        yield path
