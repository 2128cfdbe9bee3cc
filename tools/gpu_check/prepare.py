#!/usr/bin/env python3
"""Prepares a bundle that checks and times Kiln on a GPU machine with only a driver, PyTorch and NumPy.

    tools/gpu-check --arch sm_90 -o bundle     here, in the environment of `tools/bootstrap python`
    python bundle/check.py                     there
    tools/gpu-check --import measurements.json -o bundle     here again, for bundle/records.jsonl

To rehearse without a GPU, run the second command with LD_LIBRARY_PATH=build/cuda-sim.
"""

import argparse
import json
import shutil
import sys
import tempfile
import warnings
from dataclasses import asdict
from pathlib import Path

import torch

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent.parent
sys.path.append(str(ROOT / "models"))

from cases import CASES, Case, Variant  # noqa: E402
from tuning import copy_runner, export_trials, import_measurements, pack, run_kiln  # noqa: E402

MEGABYTE = 1e6


def flags_of(variant: Variant, options: argparse.Namespace) -> list[str]:
    flags = ["--target", variant.target, "--precision", variant.precision]
    if variant.target == "cuda":
        flags += ["--arch", options.arch]
    if variant.impl:
        flags += ["--force-impl", variant.impl]
    return flags


def is_tuned(case: Case, variant: Variant, options: argparse.Namespace) -> bool:
    # The runner is this machine's program, so it cannot go to a host of another family.
    can_run = variant.target == "cuda" and "aarch64" not in options.arch
    return can_run and not variant.impl and bool({case.group, case.name} & set(options.tune))


def prepare_case(case: Case, scratch: Path, options: argparse.Namespace) -> dict[str, object]:
    model, example = case.model(), torch.randn(case.input_shape)
    onnx_file, traced_file = scratch / "model.onnx", scratch / f"{case.name}.pt"
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(model, (example,), str(onnx_file), opset_version=17, dynamo=False)
        # A traced model runs without the code that defined it.
        torch.jit.save(torch.jit.trace(model, example, check_trace=False), str(traced_file))
    variants = []
    for index, variant in enumerate(case.variants):
        if variant.precision in ("tf32", "bf16") and "sm_75" in options.arch:
            continue
        module = scratch / f"{case.name}.{index}.so"
        flags = flags_of(variant, options)
        run_kiln(options.kiln, "compile", onnx_file, "-o", module, *flags)
        variants.append({**asdict(variant), "module": pack(module, options.output)})
        if is_tuned(case, variant, options):
            variants[-1]["trials"] = export_trials(
                options.kiln, onnx_file, flags, options.trials, options.output, module.stem
            )
    has_trials = any("trials" in variant for variant in variants)
    return {
        "group": case.group,
        "name": case.name,
        "input_shape": case.input_shape,
        "traced": pack(traced_file, options.output),
        "model": pack(onnx_file, options.output, f"{case.name}.onnx") if has_trials else None,
        "variants": variants,
    }


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    names = sorted({case.group for case in CASES}) + [case.name for case in CASES]
    parser.add_argument(
        "--only", nargs="+", choices=names, default=names, metavar="NAME", help=", ".join(names)
    )
    parser.add_argument(
        "--tune",
        nargs="*",
        choices=names,
        default=["layer", "suite"],
        metavar="NAME",
        help="those that get tuning trials (default: layer suite)",
    )
    parser.add_argument("--trials", type=int, default=6, help="for each of them (default: 6)")
    parser.add_argument(
        "--import",
        type=Path,
        dest="measurements",
        metavar="FILE",
        help="turn what check.py measured into records",
    )
    parser.add_argument("--arch", default="sm_90", help="the GPU's (default: sm_90)")
    parser.add_argument("-o", "--output", type=Path, default=ROOT / "build/gpu-bundle", metavar="FOLDER")
    parser.add_argument("--kiln", type=Path, default=ROOT / "build/bin/kiln")
    options = parser.parse_args()
    if not options.kiln.is_file():
        parser.error(f"{options.kiln} is missing; run tools/bootstrap build")
    if options.trials < 1:
        parser.error("--trials must be positive; --tune with no name leaves tuning out")
    if options.measurements and not options.measurements.is_file():
        parser.error(f"{options.measurements} is missing, or has been imported already")
    return options


def main() -> None:
    options = parse_options()
    if options.measurements:
        import_measurements(options.kiln, options.measurements, options.output)
        return
    options.output.mkdir(parents=True, exist_ok=True)
    manifest = []
    for case in CASES:
        if case.group in options.only or case.name in options.only:
            print(case.name, file=sys.stderr)
            with tempfile.TemporaryDirectory(prefix="kiln-gpu-check-") as scratch:
                manifest.append(prepare_case(case, Path(scratch), options))
    (options.output / "manifest.json").write_text(json.dumps(manifest, indent=2) + "\n")
    shutil.copy(HERE / "check.py", options.output)
    shutil.copytree(ROOT / "tools/python/kiln", options.output / "kiln", dirs_exist_ok=True)
    copy_runner(options.kiln, options.output)
    size = sum(file.stat().st_size for file in options.output.rglob("*"))
    print(f"{options.output}: {size / MEGABYTE:.1f} MB; copy it to the GPU machine and run its check.py")


if __name__ == "__main__":
    main()
