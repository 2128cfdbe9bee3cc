#!/usr/bin/env python3
"""Checks the modules of this bundle against PyTorch in float64, and times them against cuDNN.

Writes results.json, with each kernel's time and what the tensor cores returned. Where PyTorch sees no GPU, as
under Kiln's test driver, it checks the answers and times nothing.

Then it measures the tuner's trials into measurements.json, for `tools/gpu-check --import`.
"""

import argparse
import json
import lzma
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import kiln

BUNDLE = Path(__file__).resolve().parent
HAS_GPU = torch.cuda.is_available()
DEVICE = "cuda" if HAS_GPU else "cpu"
MODEL_BOUNDS = {"fp32": 1e-4, "tf32": 1e-2, "fp16": 1e-2, "bf16": 5e-2}
FP32_LAYER_BOUND = 1e-5
CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
SLOWEST_KERNELS_SHOWN = 3
# The tuner keeps no variant on fewer measurements.
REPEATS = 3

Record = dict[str, Any]


def unpack(name: str, scratch: Path) -> Path:
    file = scratch / name.removesuffix(".xz")
    with lzma.open(BUNDLE / name) as packed, file.open("wb") as target:
        shutil.copyfileobj(packed, target)
    return file


def median_ms(run: Callable[[], object], batches: int = 9, batch: int = 10) -> float:
    times = []
    for _ in range(batches):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        for _ in range(batch):
            run()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / batch)
    return float(statistics.median(times))


def time_pytorch(traced: Path, x: Tensor, precision: str) -> float:
    """The faster of the two layouts, each with autotuned cuDNN and as a CUDA graph."""
    dtype = torch.float16 if precision == "fp16" else torch.float32
    times = []
    for layout in {torch.contiguous_format, CHANNELS_LAST.get(x.ndim, torch.contiguous_format)}:
        model = torch.jit.load(str(traced), map_location=DEVICE).to(dtype)
        for weight in model.parameters():
            if weight.ndim == x.ndim:
                weight.data = weight.data.contiguous(memory_format=layout)
        given = x.to(dtype).contiguous(memory_format=layout)
        for _ in range(5):
            model(given)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            model(given)
        times.append(median_ms(graph.replay))
    return min(times)


def check_variant(case: Record, variant: Record, x: Tensor, expected: Tensor, scratch: Path) -> Record:
    on_device = HAS_GPU and variant["target"] == "cuda"
    x = x.to("cuda" if on_device else "cpu")
    y = torch.full(expected.shape, torch.nan, device=x.device)
    stream = torch.cuda.current_stream().cuda_stream if on_device else None
    with kiln.load(unpack(variant["module"], scratch), stream=stream) as module:
        binding = module.bind({module.inputs[0].name: x}, {module.outputs[0].name: y})
        for _ in range(3 if HAS_GPU else 1):  # From the second run on, a CUDA graph replays.
            y.fill_(torch.nan)
            binding.run()
        error = float((y.to(expected) - expected).norm() / expected.norm())
        is_one_layer = variant["precision"] == "fp32" and case["group"] != "suite"
        bound = FP32_LAYER_BOUND if is_one_layer else MODEL_BOUNDS[variant["precision"]]
        result: Record = {"error": error, "verdict": "ok" if error <= bound else "WRONG"}
        if case["group"] == "mma":
            result |= {"input": x.tolist(), "output": y.tolist()}
        if on_device and case["group"] in ("layer", "suite"):
            result["kiln_ms"] = median_ms(binding.run)
            result["kernels"] = [
                {**k, "ms": ms} for k, ms in zip(module.metadata["kernels"], binding.profile(), strict=True)
            ]
        return result


def check_case(case: Record, scratch: Path) -> Iterator[Record]:
    traced = unpack(case["traced"], scratch)
    x = torch.randn(case["input_shape"], generator=torch.Generator().manual_seed(0)).to(DEVICE)
    reference = torch.jit.load(str(traced), map_location=DEVICE).double()
    expected = reference(x.double())
    for variant in case["variants"]:
        result = {"case": case["name"], **{key: variant[key] for key in variant if key != "trials"}}
        try:
            result |= check_variant(case, variant, x, expected, scratch)
        except kiln.KilnError as error:
            is_optional = variant["target"] != "cuda" and isinstance(error, kiln.UnavailableError)
            result |= {"verdict": "skipped" if is_optional else "FAILED", "message": str(error)}
        if case["group"] == "mma":
            result["weight"] = reference.weight.tolist()
        if "kiln_ms" in result:
            try:
                result["pytorch_ms"] = time_pytorch(traced, x, variant["precision"])
            except RuntimeError as error:
                result["message"] = f"PyTorch could not be timed: {error}"
        yield result


def show(result: Record) -> None:
    line = f"{result['verdict']:8}{result['case']:22}{result['target']:7}{result['precision']:5}"
    line += f"{result['impl'] or '':27}"
    if "error" in result:
        line += f"error {result['error']:.1e}"
    if "kiln_ms" in result:
        line += f"  Kiln {result['kiln_ms']:7.3f} ms"
    if "pytorch_ms" in result:
        line += f"  PyTorch {result['pytorch_ms']:7.3f} ms  {result['pytorch_ms'] / result['kiln_ms']:.2f}x"
    print(line, result.get("message", ""), flush=True)
    for kernel in sorted(result.get("kernels", []), key=lambda k: -k["ms"])[:SLOWEST_KERNELS_SHOWN]:
        print(f"{kernel['ms']:16.3f} ms  {kernel['name']}  {kernel['impl']}  {kernel['config']}")


def sanitize() -> bool:
    sanitizer = shutil.which("compute-sanitizer") or shutil.which("/usr/local/cuda/bin/compute-sanitizer")
    if not (HAS_GPU and sanitizer):
        print("skipped compute-sanitizer, which needs the CUDA Toolkit and a GPU")
        return True
    passed = True
    for tool in ("memcheck", "racecheck"):
        # Kiln's kernels are named k0_, k1_...; the filter leaves PyTorch's alone.
        command = [sanitizer, "--tool", tool, "--error-exitcode", "1", "--kernel-name", "regex=^k[0-9]+_"]
        result = subprocess.run(
            [*command, sys.executable, __file__, "--sanitized"], capture_output=True, text=True
        )
        print(f"ok      {tool}" if result.returncode == 0 else f"FAILED  {tool}\n{result.stdout[-4000:]}")
        passed &= result.returncode == 0
    return passed


def measure_trials(trials: Record) -> dict[str, str] | None:
    """The runner's result files, by name."""
    runner = BUNDLE / "runner"
    libraries = os.pathsep.join(filter(None, [os.environ.get("LD_LIBRARY_PATH"), str(runner)]))
    with tempfile.TemporaryDirectory(prefix="kiln-gpu-check-") as scratch:
        folder = Path(scratch)
        for name, packed in trials["modules"].items():
            unpack(packed, folder).rename(folder / name)
        command: list[str | Path] = [
            runner / "kiln-measure",
            "--repeat",
            str(REPEATS),
            *sorted(folder.glob("trial*.so")),
        ]
        if subprocess.run(command, env={**os.environ, "LD_LIBRARY_PATH": libraries}).returncode != 0:
            return None
        return {file.name: file.read_text() for file in folder.glob("*.so.json")}


def tune(cases: list[Record], output: Path) -> bool:
    measurements = []
    for case in cases:
        for variant in case["variants"]:
            if not (trials := variant.get("trials")):
                continue
            results = measure_trials(trials)
            print(
                f"{'FAILED' if results is None else 'ok':8}{case['name']:22}trials in {variant['precision']}",
                flush=True,
            )
            if results is None:
                return False
            facts = {
                "case": case["name"],
                "model": case["model"],
                "flags": trials["flags"],
                "list": trials["list"],
            }
            measurements.append({**facts, "results": results})
            output.write_text(json.dumps(measurements) + "\n")
    return True


def select_cases(options: argparse.Namespace) -> list[Record]:
    cases: list[Record] = json.loads((BUNDLE / "manifest.json").read_text())
    if options.sanitized:
        return [
            {**case, "variants": [variant for variant in case["variants"] if variant["target"] == "cuda"]}
            for case in cases
            if case["group"] == "schedule"
        ]
    return [case for case in cases if not options.only or {case["group"], case["name"]} & set(options.only)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", metavar="NAME", help="groups or cases, from manifest.json")
    parser.add_argument("-o", "--output", type=Path, default=Path("results.json"))
    parser.add_argument("--sanitized", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    cases = select_cases(options)
    if not cases:
        parser.error("the bundle has no such case")

    torch.set_grad_enabled(False)
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = False  # By default PyTorch's fp32 conv is not fp32.
    machine = torch.cuda.get_device_name() if HAS_GPU else "no GPU, so nothing is timed"
    print(f"{machine}; PyTorch {torch.__version__}")
    if HAS_GPU:
        torch.cuda.set_stream(torch.cuda.Stream())

    results: list[Record] = []
    for case in cases:
        with tempfile.TemporaryDirectory(prefix="kiln-gpu-check-") as scratch:
            for result in check_case(case, Path(scratch)):
                show(result)
                results.append(result)
        if not options.sanitized:
            options.output.write_text(json.dumps({"machine": machine, "results": results}) + "\n")
    is_clean = options.sanitized or not any(case["group"] == "schedule" for case in cases) or sanitize()
    if not options.sanitized:
        is_clean &= tune(cases, options.output.with_name("measurements.json"))
    return 0 if is_clean and all(result["verdict"] in ("ok", "skipped") for result in results) else 1


if __name__ == "__main__":
    sys.exit(main())
