#!/usr/bin/env python3
"""Prepares a bundle that checks and times Kiln on a GPU machine with only a driver, PyTorch and NumPy.

    tools/gpu-check --arch sm_90 -o bundle     here, in the environment of `tools/bootstrap python`
    python bundle/check.py                     there

To rehearse without a GPU, run the second command with LD_LIBRARY_PATH=build/cuda-sim.
"""

import argparse
import json
import lzma
import shutil
import subprocess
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

MEGABYTE = 1e6


def pack(file: Path, bundle: Path) -> str:
    name = f"{file.name}.xz"
    with file.open("rb") as source, lzma.open(bundle / name, "wb", preset=3) as packed:
        shutil.copyfileobj(source, packed)
    file.unlink()
    return name


def compile_variant(model: Path, variant: Variant, module: Path, options: argparse.Namespace) -> None:
    command = [options.kiln, "compile", model, "-o", module, "--target", variant.target]
    command += ["--precision", variant.precision]
    if variant.target == "cuda":
        command += ["--arch", options.arch]
    if variant.impl:
        command += ["--force-impl", variant.impl]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode != 0:
        sys.exit(result.stderr)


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
        compile_variant(onnx_file, variant, module, options)
        variants.append({**asdict(variant), "module": pack(module, options.output)})
    return {
        "group": case.group,
        "name": case.name,
        "input_shape": case.input_shape,
        "traced": pack(traced_file, options.output),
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
    parser.add_argument("--arch", default="sm_90", help="the GPU's (default: sm_90)")
    parser.add_argument("-o", "--output", type=Path, default=ROOT / "build/gpu-bundle", metavar="FOLDER")
    parser.add_argument("--kiln", type=Path, default=ROOT / "build/bin/kiln")
    options = parser.parse_args()
    if not options.kiln.is_file():
        parser.error(f"{options.kiln} is missing; run tools/bootstrap build")
    return options


def main() -> None:
    options = parse_options()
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
    size = sum(file.stat().st_size for file in options.output.iterdir())
    print(f"{options.output}: {size / MEGABYTE:.1f} MB; copy it to the GPU machine and run its check.py")


if __name__ == "__main__":
    main()
