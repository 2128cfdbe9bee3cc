"""Segments NIfTI files by running `kiln-segment`."""

import os
import subprocess

from kiln._compiler import File, find_program
from kiln._errors import KilnError


def segment(
    module: File,
    input: File,
    output: File,
    *,
    volumes: bool = False,
    skip_done: bool = False,
    threads: int = 0,
    device: int = 0,
    platform: int = 0,
) -> None:
    """Writes the labels of a scan, or of a folder of scans, as `kiln-segment` does. See docs/segmentation.md.

    If some scans fail, the others are still written, and the error names each that failed.
    """
    options = {"input": os.fspath(input), "output": os.fspath(output)}
    options |= {"threads": str(threads), "device": str(device), "platform": str(platform)}
    words = [f"--{name}={value}" for name, value in options.items()]
    words += ["--volumes"] * volumes + ["--skip-done"] * skip_done
    result = subprocess.run([find_program("kiln-segment"), *words, "--", module], capture_output=True)
    if result.returncode != 0:
        lines = [line.removeprefix("error: ") for line in result.stderr.decode(errors="replace").splitlines()]
        raise KilnError("\n".join(lines) or f"kiln-segment ended with status {result.returncode}")
