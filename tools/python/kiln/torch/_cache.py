"""Compiled modules on disk, by content."""

import contextlib
import hashlib
import os
import re
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

from kiln._compiler import File, find_program
from kiln._errors import KilnError
from kiln._module import Module

_ENTRY = re.compile(r"[0-9a-f]{64}(\.so)?")


def default_folder() -> Path:
    if folder := os.environ.get("KILN_CACHE_DIR"):
        return Path(folder, "torch")
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "kiln", "torch")


def key_of(files: Iterable[File], options: str) -> str:
    """Machines that share a folder may differ in their Kiln and in their CPU."""
    program = find_program().stat()
    cpu = re.findall(
        r"^(?:model name|flags|Features|CPU part)\s*:.*", Path("/proc/cpuinfo").read_text(), re.M
    )
    digest = hashlib.sha256(repr((options, program.st_size, program.st_mtime_ns, sorted(set(cpu)))).encode())
    for path in files:
        with open(path, "rb") as file:
            digest.update(b"%d:" % os.fstat(file.fileno()).st_size)
            while block := file.read(1 << 20):
                digest.update(block)
    return digest.hexdigest()


class Cache:
    """Any number of processes may share one. The entries that were used longest ago go first."""

    def __init__(self, folder: Path, limit: int) -> None:
        self._folder, self._limit = folder, limit
        self.kernels = folder / "kernels"
        """For --cache-dir. Other weights for the same layers need the same kernels."""

    def find(self, key: str, load: Callable[[Path], Module]) -> Module | None:
        path = self._folder / f"{key}.so"
        try:
            module = load(path)
        except (FileNotFoundError, KilnError):  # A damaged entry is compiled again too.
            return None
        with contextlib.suppress(OSError):
            os.utime(path)
        return module

    def add(self, key: str, write: Callable[[Path], object], load: Callable[[Path], Module]) -> Module:
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=self._folder, prefix="compiling-") as scratch:
            path = Path(scratch, "model.so")
            write(path)
            module = load(path)  # Before anyone can evict it.
            path.replace(self._folder / f"{key}.so")
        self._evict()
        return module

    def _evict(self) -> None:
        entries = []
        for path in (*self._folder.glob("*.so"), *self.kernels.glob("*")):
            with contextlib.suppress(FileNotFoundError):
                if _ENTRY.fullmatch(path.name):
                    entries.append((path.stat(), path))
        kept = 0
        for status, path in sorted(entries, key=lambda entry: entry[0].st_mtime_ns, reverse=True):
            if kept + status.st_size <= self._limit:
                kept += status.st_size
            else:
                path.unlink(missing_ok=True)
