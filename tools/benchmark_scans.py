#!/usr/bin/env python3
"""Times nnU-Net's own command and kiln-segment on one folder of scans, and compares their labels.

    models/nnunet_phantom.py phantom
    tools/benchmark_scans.py phantom/model phantom/images

It needs the environment that `tools/bootstrap test` makes, with tools/python on PYTHONPATH and build/bin on
PATH. Each time is that of the whole command. The compile is not in it.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import nibabel
import numpy as np


def measure(name: str, command: Sequence[str | Path], threads: int) -> float:
    """Prints the time and the peak of the command's largest process, and returns the seconds."""
    limits = dict.fromkeys(("OMP_NUM_THREADS", "nnUNet_def_n_proc"), str(threads))
    start = time.perf_counter()
    child = subprocess.Popen(command, env=os.environ | limits, stdout=subprocess.DEVNULL)
    _, child.returncode, usage = os.wait4(child.pid, 0)
    seconds = time.perf_counter() - start
    if child.returncode != 0:
        sys.exit(f"error: {name} failed")
    print(f"{name:14}{seconds:8.2f} s{usage.ru_maxrss * 1024 / 1e9:7.2f} GB", flush=True)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", type=Path)
    parser.add_argument("images", type=Path)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--keep", type=Path, help="a folder for the module and both sets of labels")
    options, flags = parser.parse_known_args()
    folds = sorted(path.name.removeprefix("fold_") for path in options.model.glob("fold_*"))
    with tempfile.TemporaryDirectory(prefix="kiln-") as scratch:
        folder = options.keep or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        module, ours, theirs = folder / "model.so", folder / "kiln", folder / "nnunet"
        compiler = [sys.executable, "-m", "kiln.nnunet", options.model, "-o", module, "-f", *folds, *flags]
        subprocess.run(compiler, check=True)
        stock = [Path(sys.executable).with_name("nnUNetv2_predict_from_modelfolder"), "-m", options.model]
        stock += [
            "-i",
            options.images,
            "-o",
            theirs,
            "-f",
            *folds,
            "-device",
            "cpu",
            "--disable_progress_bar",
        ]
        segment = ["kiln-segment", module, "-i", options.images, "-o", ours, f"--threads={options.threads}"]
        ratio = measure("nnU-Net", stock, options.threads) / measure("kiln-segment", segment, options.threads)
        print(f"{ratio:.1f} times as fast")
        for labels in sorted(ours.glob("*.nii.gz")):
            pair = [np.asanyarray(nibabel.load(path).dataobj) for path in (labels, theirs / labels.name)]
            print(f"{labels.name}: {np.mean(pair[0] == pair[1]):.4%} of the labels agree")


if __name__ == "__main__":
    main()
