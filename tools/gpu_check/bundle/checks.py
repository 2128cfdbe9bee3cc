"""The jobs that check answers, and the tuner's trials."""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import torch
from eager import MODEL_BOUNDS, arrays_of, device, sample_of, synchronize
from isolation import LONGEST_MESSAGE, Record
from workspace import BUNDLE, Workspace

import kiln

FP32_LAYER_BOUND = 1e-5
NETWORK_GROUPS = ("default", "suite", "trained", "window")
# The tuner keeps no variant on fewer measurements.
TRIAL_REPEATS = 3


def bound_of(case: Record, variant: Record) -> float:
    is_one_layer = variant["precision"] == "fp32" and case["group"] not in NETWORK_GROUPS
    return FP32_LAYER_BOUND if is_one_layer else MODEL_BOUNDS[variant["precision"]]


def load_variant(path: Path) -> kiln.Module:
    """For CUDA, on PyTorch's current stream."""
    return kiln.load(
        path, stream=torch.cuda.current_stream().cuda_stream if device().type == "cuda" else None
    )


def describe_machine() -> Iterator[Record]:
    gpu = torch.cuda.get_device_name() if device().type == "cuda" else "no GPU: a rehearsal on the CPU"
    threads = len(os.sched_getaffinity(0))
    yield {"verdict": "ok", "message": f"{gpu}; {threads} CPU threads; PyTorch {torch.__version__}"}


def check_module(case: Record, variant: Record, space: Workspace) -> Iterator[Record]:
    path, sample = space.module(case, variant), sample_of(case, space)
    is_cuda = variant["target"] == "cuda"
    with space.gpu(alone=False):
        try:
            module = load_variant(path) if is_cuda else kiln.load(path)
        except kiln.UnavailableError as error:
            # A machine may lack OpenCL, and Turing lacks these types.
            is_optional = not is_cuda or variant["precision"] in ("tf32", "bf16")
            yield {"verdict": "skipped" if is_optional else "FAILED", "message": str(error)}
            return
        results = []
        with module:
            # From the host's memory, unless it is large; from the GPU's; and again as a CUDA graph.
            from_host = [] if case["is_timed"] else [(sample, 1)]
            for each, runs in [*from_host, (sample.on_device() if is_cuda else sample, 2)]:
                y = each.blank()
                binding = module.bind({"input": each.x}, {"output": y})
                for _ in range(runs):
                    y.fill_(torch.nan)
                    binding.run()
                    results.append(each.verdict(y, bound_of(case, variant)))
    result = max(results, key=lambda result: (result["verdict"] != "ok", result["error"]))
    if case["group"] == "mma":
        result |= {
            "input": sample.x.tolist(),
            "weight": arrays_of(case, space)[0].tolist(),
            "output": y.tolist(),
        }
    if case["group"] == "trained":
        result["message"] = (
            f"{(y.argmax(1).cpu() == sample.expected.argmax(1)).double().mean():.3%} of PyTorch's labels"
        )
    yield result


def check_side_stream(case: Record, variant: Record, space: Workspace) -> Iterator[Record]:
    """The input is dropped while the run is still queued, and PyTorch is asked for as much memory again."""
    path, sample = space.module(case, variant), sample_of(case, space)
    streams = torch.get_device_module(device())
    with space.gpu(alone=False):
        sample, side = sample.on_device(), streams.Stream()
        y = sample.blank()
        with streams.stream(side):
            module = load_variant(path)
        with module:
            module.run(
                {"input": sample.x}, {"output": sample.blank()}
            )  # A first run allocates, and so waits.
            synchronize()
            if device().type == "cuda":
                with streams.stream(side):
                    torch.cuda._sleep(200_000_000)
            module.run({"input": sample.x.clone()}, {"output": y})
            litter = [torch.full_like(sample.x, torch.nan) for _ in range(8)]
            synchronize()
            del litter
        result = sample.verdict(y, bound_of(case, variant))
    yield result


def sanitize(case: Record, variants: list[Record], tool: str, space: Workspace) -> Iterator[Record]:
    sanitizer = shutil.which("compute-sanitizer", path=f"{os.environ['PATH']}:/usr/local/cuda/bin")
    if sanitizer is None:
        yield {"verdict": "skipped", "message": "compute-sanitizer comes with the CUDA Toolkit"}
        return
    modules = [space.module(case, variant) for variant in variants]
    command = [sanitizer, "--tool", tool, "--error-exitcode", "1", sys.executable, f"{BUNDLE}/run_once.py"]
    with space.gpu(alone=False):
        run = subprocess.run(
            [*command, *modules], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )
    yield (
        {"verdict": "FAILED", "message": run.stdout[:LONGEST_MESSAGE]}
        if run.returncode
        else {"verdict": "ok"}
    )


def measure_trials(case: Record, trials: Record, space: Workspace) -> Iterator[Record]:
    modules = {name: space.unpacked(packed) for name, packed in trials["modules"].items()}
    folder = space.once(f"{trials['stem']}.trials", Path.mkdir)
    for name, path in modules.items():
        path.rename(folder / name)
    command = [str(space.program("kiln-measure")), "--repeat", str(TRIAL_REPEATS)]
    with space.gpu(alone=True):
        subprocess.run([*command, *sorted(folder.glob("trial*.so"))], check=True)
    results = {file.name: file.read_text() for file in folder.glob("*.so.json")}
    measured = {
        "case": case["name"],
        "model": case["model"],
        "flags": trials["flags"],
        "list": trials["list"],
    }
    yield {"verdict": "ok", "measurements": {**measured, "results": results}}
