"""A workbench that can also run Windows programs."""

import json
import unittest
from pathlib import Path
from typing import Any

import numpy as np
from workbench import BUILD, SOURCE, Workbench, needs_x86

PROGRAMS = BUILD / "test/wine"
WINE = f"'{SOURCE}/test/wine/run' '{PROGRAMS}/prefix'"
MINGW = "x86_64-w64-mingw32-gcc-posix"


@needs_x86
@unittest.skipUnless(
    Path("/usr/lib/wine/wine64").exists() and (PROGRAMS / "run_tensors.exe").exists(),
    "needs wine64 and MinGW-w64, which tools/bootstrap test installs",
)
class WineBench(Workbench):
    def command_to_run(self, dll: str, x: Any, weights: str = "") -> str:
        Path("inputs").write_bytes(np.int64(x.shape).tobytes() + x.tobytes())
        return f"{WINE} '{PROGRAMS}/run_tensors.exe' '{dll}' inputs outputs {weights and repr(weights)}"

    def run_dll(self, dll: str, x: Any, weights: str = "") -> Any:
        """For a model of one input and one output of floats."""
        self.metadata = json.loads(self.shell(self.command_to_run(dll, x, weights)))
        rank = len(self.metadata["outputs"][0]["shape"])
        shape = np.fromfile("outputs", np.int64, rank)
        return np.fromfile("outputs", np.float32, offset=shape.nbytes).reshape(shape)

    def play(self, scenario: str, dll: str = "model.dll") -> list[str]:
        return self.shell(f"{WINE} '{PROGRAMS}/scenarios.exe' {scenario} '{dll}'").splitlines()
