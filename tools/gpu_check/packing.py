"""Puts files and programs into a bundle."""

import lzma
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

PRESET = 2
# Every Linux has these, and they must match its own loader and driver.
SYSTEM_LIBRARIES = ("libc.", "libm.", "libstdc++.", "libgcc_s.")
LAUNCHER = """#!/bin/sh
LD_LIBRARY_PATH=${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}${0%/*}/lib exec "${0%/*}/lib/program" "$@"
"""


def run_kiln(kiln: Path, *words: object) -> str:
    result = subprocess.run([kiln, *map(str, words)], capture_output=True, text=True)
    if result.returncode != 0:
        sys.exit(result.stderr)
    return (
        "".join(line for line in result.stderr.splitlines(keepends=True) if "warning" in line) + result.stdout
    )


def pack(file: Path, bundle: Path, name: str = "") -> str:
    name = f"{name or file.name}.xz"
    with file.open("rb") as source, lzma.open(bundle / name, "wb", preset=PRESET) as packed:
        shutil.copyfileobj(source, packed)
    return name


def unpack(packed_file: Path, file: Path) -> None:
    with lzma.open(packed_file) as packed, file.open("wb") as target:
        shutil.copyfileobj(packed, target)


def pack_program(program: Path, name: str, bundle: Path) -> None:
    """With the libraries that it needs, and a script called `name` that starts it."""
    with tempfile.TemporaryDirectory(prefix="kiln-gpu-check-") as scratch:
        launcher, libraries = Path(scratch, name), Path(scratch, "lib")
        launcher.write_text(LAUNCHER)
        launcher.chmod(0o755)
        libraries.mkdir()
        subprocess.run(["strip", "-o", libraries / "program", program], check=True)
        for line in subprocess.check_output(["ldd", program], text=True).splitlines():
            library, arrow, path, *_ = *line.split(), ""
            if arrow == "=>" and not library.startswith(SYSTEM_LIBRARIES):
                shutil.copy(path, libraries / library)
        with (
            lzma.open(bundle / f"{name}.tar.xz", "wb", preset=PRESET) as packed,
            tarfile.open(fileobj=packed, mode="w") as archive,
        ):
            archive.add(scratch, ".")
