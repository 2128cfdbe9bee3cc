"""Compiled modules on disk, by content."""

import contextlib
import hashlib
import os
import re
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

from kiln._compiler import File, find_program
from kiln._errors import KilnError, OutOfMemoryError
from kiln._module import Module

DEFAULT_BYTES = 10 * 2**30
_ENTRY = re.compile(r"[0-9a-f]{64}(\.so|\.[0-9a-f]{64})?")


def default_folder(user: str) -> Path:
    if folder := os.environ.get("KILN_CACHE_DIR"):
        return Path(folder, user)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "kiln", user)


def digest_of(facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()


def key_of(facts: object, files: Iterable[File] = ()) -> str:
    """Machines that share a folder may differ in their Kiln and in their CPU."""
    program = find_program().stat()
    cpu = re.findall(
        r"^(?:model name|flags|Features|CPU part)\s*:.*", Path("/proc/cpuinfo").read_text(), re.M
    )
    digest = hashlib.sha256(repr((facts, program.st_size, program.st_mtime_ns, sorted(set(cpu)))).encode())
    for path in files:
        with open(path, "rb") as file:
            digest.update(b"%d:" % os.fstat(file.fileno()).st_size)
            while block := file.read(1 << 20):
                digest.update(block)
    return digest.hexdigest()


class Cache:
    """Any number of processes may share one. The entries that were used longest ago go first."""

    def __init__(self, folder: Path, limit: int = DEFAULT_BYTES) -> None:
        self._folder, self._limit = folder, limit
        self.kernels = folder / "kernels"
        """For --cache-dir. Other weights for the same layers need the same kernels."""

    def find(self, key: str, load: Callable[[Path], Module]) -> Module | None:
        path = self._folder / f"{key}.so"
        try:
            module = load(path)
        except OutOfMemoryError:
            raise
        except (FileNotFoundError, KilnError):  # A damaged entry is compiled again too.
            return None
        with contextlib.suppress(OSError):
            os.utime(path)
        return module

    def add(self, key: str, write: Callable[[Path], object], load: Callable[[Path], Module]) -> Module:
        with self._scratch() as scratch:
            path = Path(scratch, "model.so")
            write(path)
            module = load(path)  # Before anyone can evict it.
            path.replace(self._folder / f"{key}.so")
        self._evict()
        return module

    def notes(self, key: str) -> list[str]:
        """Those that `add_note` left, and that are still whole."""
        notes = []
        for path in sorted(self._folder.glob(f"{key}.*")):
            with contextlib.suppress(OSError):
                if path.suffix[1:] == digest_of(note := path.read_text(errors="replace")):
                    notes.append(note)
                    os.utime(path)
        return notes

    def add_note(self, key: str, note: str) -> None:
        with self._scratch() as scratch:
            Path(scratch, "note").write_text(note)
            Path(scratch, "note").replace(self._folder / f"{key}.{digest_of(note)}")

    def _scratch(self) -> tempfile.TemporaryDirectory[str]:
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        return tempfile.TemporaryDirectory(dir=self._folder, prefix="compiling-")

    def _evict(self) -> None:
        entries = []
        for path in (*self._folder.glob("*.*"), *self.kernels.glob("*")):
            with contextlib.suppress(FileNotFoundError):
                if _ENTRY.fullmatch(path.name):
                    entries.append((path.stat(), path))
        kept = 0
        for status, path in sorted(entries, key=lambda entry: entry[0].st_mtime_ns, reverse=True):
            if kept + status.st_size <= self._limit:
                kept += status.st_size
            else:
                path.unlink(missing_ok=True)
