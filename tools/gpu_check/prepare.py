#!/usr/bin/env python3
"""Prepares a bundle that checks and times Kiln on a GPU machine with only a driver, PyTorch and NumPy.

    tools/gpu-check -o bundle     here, in the environment of `tools/bootstrap python`
    python bundle/check.py        there
    tools/gpu-check --import measurements.json -o bundle     here again, after --tune

To rehearse without a GPU, run the second command with LD_LIBRARY_PATH=build/cuda-sim.
"""

import argparse
import importlib.metadata
import json
import os
import platform
import shutil
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path

import torch

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent.parent
sys.path.append(str(ROOT / "models"))

from cases import CASES, CPU_MODELS, DEFAULT_NAMES, Case, Variant  # noqa: E402
from exporting import export  # noqa: E402
from tuning import copy_runner, export_trials, import_measurements, pack, run_kiln  # noqa: E402

MEGABYTE = 1e6


def flags_of(case: Case, variant: Variant, options: argparse.Namespace) -> list[str]:
    flags = ["--target", variant.target, "--precision", variant.precision]
    if variant.target == "cuda" and options.arch:
        host = "aarch64" if "aarch64" in options.arch else ""
        flags += ["--arch", host if case.group == "default" else options.arch]
    if variant.impl:
        flags += ["--force-impl", variant.impl]
    return flags


def shares_our_programs(options: argparse.Namespace) -> bool:
    """The tuner's runner and ONNX Runtime come from this machine, so the GPU's host must be of its family."""
    return "aarch64" not in options.arch or platform.machine() == "aarch64"


def is_tuned(case: Case, variant: Variant, options: argparse.Namespace) -> bool:
    return variant.target == "cuda" and not variant.impl and bool({case.group, case.name} & set(options.tune))


def add_module(model: Path, name: str, flags: list[str], options: argparse.Namespace) -> str:
    with tempfile.TemporaryDirectory(prefix="kiln-gpu-check-") as scratch:
        run_kiln(options.kiln, "compile", model, "-o", Path(scratch, name), *flags)
        return pack(Path(scratch, name), options.output)


def compile_case(case: Case, folder: Path, code: str, options: argparse.Namespace) -> dict[str, object]:
    model = folder / f"{case.name}.onnx"
    variants = []
    for index, variant in enumerate(case.variants):
        if variant.precision in ("tf32", "bf16") and "sm_75" in options.arch:
            continue
        stem, flags = f"{case.name}.{index}", flags_of(case, variant, options)
        variants.append({**asdict(variant), "module": add_module(model, f"{stem}.so", flags, options)})
        if is_tuned(case, variant, options):
            variants[-1]["trials"] = export_trials(
                options.kiln, model, flags, options.trials, options.output, stem
            )
    runs_on_cpu = case.name in CPU_MODELS and shares_our_programs(options)
    cpu_flags = ["--arch", options.cpu_arch]
    needs_model = runs_on_cpu or any("trials" in variant for variant in variants)
    print(case.name, file=sys.stderr)
    return {
        "group": case.group,
        "name": case.name,
        "is_timed": case.is_timed,
        "input_shape": case.input_shape,
        "code": code,
        "weights": pack(folder / f"{case.name}.npz", options.output),
        "model": pack(model, options.output) if needs_model else None,
        "cpu_module": add_module(model, f"{case.name}.cpu.so", cpu_flags, options) if runs_on_cpu else None,
        "variants": variants,
    }


def prepare_cases(cases: list[Case], options: argparse.Namespace) -> list[dict[str, object]]:
    """Exports one case while the earlier ones compile."""
    with (
        tempfile.TemporaryDirectory(prefix="kiln-gpu-check-") as scratch,
        ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool,
    ):
        folder, compiled = Path(scratch), []
        for case in cases:
            files = folder / f"{case.name}.onnx", folder / f"{case.name}.npz"
            code = export(case.model(), torch.randn(case.input_shape), *files)
            compiled.append(pool.submit(compile_case, case, folder, code, options))
        return [future.result() for future in compiled]


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    names = sorted({case.group for case in CASES}) + [case.name for case in CASES]
    parser.add_argument(
        "--only", nargs="+", choices=names, default=DEFAULT_NAMES, metavar="NAME", help=", ".join(names)
    )
    parser.add_argument(
        "--tune",
        nargs="*",
        choices=names,
        default=[],
        metavar="NAME",
        help="those that get tuning trials (default: none)",
    )
    parser.add_argument("--trials", type=int, default=6, help="for each of them (default: 6)")
    parser.add_argument(
        "--import",
        type=Path,
        dest="measurements",
        metavar="FILE",
        help="turn what check.py measured into records",
    )
    parser.add_argument(
        "--arch", default="", help="the GPU's, if you know it (default: Kiln's, which run on any)"
    )
    parser.add_argument(
        "--cpu-arch",
        default="x86-64-v3,x86-64-v4" if platform.machine() == "x86_64" else "neoverse-n1",
        help="for the CPU modules (default: %(default)s)",
    )
    parser.add_argument("-o", "--output", type=Path, default=ROOT / "build/gpu-bundle", metavar="FOLDER")
    parser.add_argument("--kiln", type=Path, default=ROOT / "build/bin/kiln")
    options = parser.parse_args()
    if not options.kiln.is_file():
        parser.error(f"{options.kiln} is missing; run tools/bootstrap build")
    if options.trials < 1:
        parser.error("--trials must be positive")
    if options.tune and not shares_our_programs(options):
        parser.error("--tune needs a host of this machine's family; prepare the bundle on one")
    if options.measurements and not options.measurements.is_file():
        parser.error(f"{options.measurements} is missing, or has been imported already")
    return options


def main() -> None:
    options = parse_options()
    if options.measurements:
        import_measurements(options.kiln, options.measurements, options.output)
        return
    options.output.mkdir(parents=True, exist_ok=True)
    manifest = prepare_cases([case for case in CASES if {case.group, case.name} & set(options.only)], options)
    (options.output / "manifest.json").write_text(json.dumps(manifest, indent=2) + "\n")
    for source, name in [(HERE / "bundle", ""), (ROOT / "tools/python/kiln", "kiln")]:
        shutil.copytree(
            source, options.output / name, ignore=shutil.ignore_patterns("__pycache__"), dirs_exist_ok=True
        )
    if any(case["cpu_module"] for case in manifest):
        # Not by importing it, which loads the system's C++ library in place of the one that PyTorch needs.
        files = importlib.metadata.files("onnxruntime") or []
        library = next(Path(file.locate()) for file in files if file.name.startswith("libonnxruntime.so."))
        pack(library, options.output, "libonnxruntime.so")
    if options.tune:
        copy_runner(options.kiln, options.output)
    size = sum(file.stat().st_size for file in options.output.rglob("*"))
    print(f"{options.output}: {size / MEGABYTE:.1f} MB; copy it to the GPU machine and run its check.py")


if __name__ == "__main__":
    main()
