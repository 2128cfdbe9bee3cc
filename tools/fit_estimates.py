#!/usr/bin/env python3
"""Holds the CPU's cost estimates against measured times, on single layers.

    models/export.py layers --out layers
    tools/fit_estimates.py layers/*

Each layer is timed as Kiln compiles it, and then with each implementation and several Winograd tiles forced.
It prints how much slower Kiln's choice is than the best of those. Last, it fits each implementation's scale,
which is its entry in backends/cpu/schedules/costs.h. Run it on an idle machine, where Kiln's wheel is
installed.
"""

import argparse
import json
import statistics
import subprocess
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import combinations_with_replacement
from pathlib import Path
from typing import Any

import numpy as np

from kiln import load

BASELINE = "cpu.conv.direct"
CHOSEN = "chosen"
FEWEST_RUNS = 5
TILES = (2, 4)


def kiln(*words: str | Path) -> str | None:
    result = subprocess.run(["kiln", *words], capture_output=True, text=True)
    return result.stdout if result.returncode == 0 else None


@dataclass(frozen=True)
class Time:
    whole: float
    of_convs: float


def measure(paths: Mapping[str, Path], seconds: float) -> dict[str, Time]:
    """The modules take turns run by run, and the fastest run counts, since a machine's speed drifts."""
    with ExitStack() as stack:
        modules = {name: stack.enter_context(load(path)) for name, path in paths.items()}
        random = np.random.default_rng(0)
        inputs = {port.name: random.random(port.shape).astype(port.dtype) for port in modules[CHOSEN].inputs}
        bindings = {name: module.bind(inputs) for name, module in modules.items()}
        runs: dict[str, list[list[float]]] = defaultdict(list)
        end = time.monotonic() + seconds * len(modules)
        while time.monotonic() < end or len(runs[CHOSEN]) < FEWEST_RUNS:
            for name, binding in bindings.items():
                runs[name].append(binding.profile())
        times = {}
        for name, module in modules.items():
            least = np.min(runs[name], axis=0)
            is_conv = [".conv." in kernel["impl"] for kernel in module.metadata["kernels"]]
            times[name] = Time(least.sum(), least[is_conv].sum())
        return times


def compile_all(model: Path, folder: Path, implementations: Iterable[str]) -> dict[str, Path]:
    """Leaves out the forced ones that do not suit the layer."""
    flags: dict[str, list[str]] = {CHOSEN: []}
    flags |= {name: [f"--force-impl={name}"] for name in implementations}
    modules = {name: folder / f"{name}.so" for name in flags}
    return {
        name: path
        for name, path in modules.items()
        if kiln("compile", model, "-o", path, *flags[name]) is not None
    }


def estimates(model: Path, folder: Path) -> Iterator[Any]:
    """Of the best config of each implementation that can take the model's conv."""
    stop = "select-implementations"
    kiln("compile", model, "--disable-pass=choose-conv-forms", f"--stop-after={stop}", f"--dump-dir={folder}")
    (dump,) = folder.glob(f"*-{stop}.json")
    for node in json.loads(dump.read_text())["graph"]["nodes"]:
        yield from (
            each for each in node.get("considered", ()) if ".conv." in each["impl"] and each.get("seconds")
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="+", type=Path, metavar="CASE_DIR")
    parser.add_argument("--seconds", type=float, default=0.3, help="for each module (default: 0.3)")
    options = parser.parse_args()
    ratios = defaultdict(list)
    for case in options.cases:
        with tempfile.TemporaryDirectory(prefix="kiln-") as scratch:
            model, folder = case / "model.onnx", Path(scratch)
            estimated = {each["impl"]: each["seconds"] for each in estimates(model, folder / "dump")}
            names = list(estimated)
            for name in (name for name in estimated if ".winograd." in name):
                tiles = combinations_with_replacement(TILES, name.count("x") + 1)
                names += [f"{name.rpartition('.')[0]}.f{'x'.join(map(str, tile))}" for tile in tiles]
            times = measure(compile_all(model, folder, names), options.seconds)
        chosen = times.pop(CHOSEN).whole
        for name in estimated:
            ratios[".".join(name.split(".")[:3])].append(times[name].of_convs / estimated[name])
        if times:
            fastest, best = min((each.whole, name) for name, each in times.items())
            print(f"{case.name:28}{chosen:8.2f} ms, {chosen / fastest - 1:+5.0%} beside {best}", flush=True)
    for name, each in ratios.items():
        scale = statistics.median(each) / statistics.median(ratios[BASELINE])
        print(f"{name}: multiply its scale by {scale:.2f}, from {len(each)} layers")


if __name__ == "__main__":
    main()
