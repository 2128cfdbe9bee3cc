"""What the jobs share: the bundle's files, modules that are compiled here, and turns on the GPU."""

import fcntl
import lzma
import shutil
import signal
import subprocess
import tarfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from isolation import Record

BUNDLE = Path(__file__).resolve().parent


@dataclass(frozen=True)
class Workspace:
    folder: Path
    longest_turn: int
    """In seconds. A job that hangs on the GPU must not keep the others from it."""

    @contextmanager
    def _locked(self, name: str, mode: int) -> Iterator[None]:
        with (self.folder / f"{name}.lock").open("w") as file:
            fcntl.flock(file, mode)
            yield

    @contextmanager
    def gpu(self, *, alone: bool) -> Iterator[None]:
        """A turn. Whatever is timed or autotuned needs the GPU alone; compilers go on beside it."""
        with self._locked("gpu", fcntl.LOCK_EX if alone else fcntl.LOCK_SH):
            signal.alarm(self.longest_turn)
            try:
                yield
            finally:
                signal.alarm(0)

    def once(self, name: str, make: Callable[[Path], object]) -> Path:
        """A file that the first job to ask for it makes. `make` may take a turn, so do not ask during one."""
        path, partial = self.folder / name, self.folder / f"partial.{name}"
        with self._locked(name, fcntl.LOCK_EX):
            if not path.exists():
                make(partial)
                partial.rename(path)
        return path

    def unpacked(self, name: str) -> Path:
        def unpack(path: Path) -> None:
            with lzma.open(BUNDLE / name) as packed, path.open("wb") as file:
                shutil.copyfileobj(packed, file)

        return self.once(name.removesuffix(".xz"), unpack)

    def program(self, name: str) -> Path | None:
        """One that the bundle carries, or else this machine's."""
        if not (archive := BUNDLE / f"{name}.tar.xz").exists():
            return Path(found) if (found := shutil.which(name)) else None

        def extract(folder: Path) -> None:
            with tarfile.open(archive) as packed:
                packed.extractall(folder, filter="data")

        return self.once(name, extract) / name

    def module(self, case: Record, variant: Record) -> Path:
        if (BUNDLE / f"{variant['module']}.xz").exists():
            return self.unpacked(f"{variant['module']}.xz")

        def compile_to(path: Path) -> None:
            words = ["compile", self.unpacked(case["model"]), "-o", path, *variant["flags"]]
            result = subprocess.run([self.program("kiln") or "kiln", *words], capture_output=True)
            if result.returncode != 0:
                raise RuntimeError(result.stderr.decode())

        return self.once(variant["module"], compile_to)
