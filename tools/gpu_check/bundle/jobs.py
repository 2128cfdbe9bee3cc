"""What check.py runs, each in a process of its own. With no GPU, the same lines rehearse on the CPU."""

import lzma
import math
import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from isolation import LONGEST_MESSAGE, Record
from onnx_runtime import Session
from torch import Tensor

import kiln

BUNDLE = Path(__file__).resolve().parent
MODEL_BOUNDS = {"fp32": 1e-4, "tf32": 1e-2, "fp16": 1e-2, "bf16": 5e-2}
FP32_LAYER_BOUND = 1e-5
CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
# The tuner keeps no variant on fewer measurements.
TRIAL_REPEATS = 3


def unpack(name: str, scratch: Path) -> Path:
    file = scratch / name.removesuffix(".xz")
    with lzma.open(BUNDLE / name) as packed, file.open("wb") as target:
        shutil.copyfileobj(packed, target)
    return file


def best_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def median_ms(run: Callable[[], object], device: torch.device) -> float:
    """Runs go in batches long enough to hide the wait at the end of each."""
    batch_seconds, fewest_batches, most_batches, enough_seconds = 0.02, 3, 15, 1

    def seconds_each(count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            run()
        torch.get_device_module(device).synchronize()
        return (time.perf_counter() - start) / count

    count = math.ceil(batch_seconds / min(seconds_each(1), seconds_each(1)))
    times: list[float] = []
    while len(times) < fewest_batches or (len(times) < most_batches and sum(times) * count < enough_seconds):
        times.append(seconds_each(count))
    return statistics.median(times) * 1000


class EagerModel:
    """A case as plain calls of PyTorch's operators, which follow its global settings as a module's do."""

    def __init__(self, case: Record, scratch: Path, device: torch.device) -> None:
        # The code says `device(type='cpu')` where it makes a tensor.
        names = {"torch": torch, "inf": math.inf, "device": lambda **_: device}
        exec(case["code"], names)
        self.forward = names["forward"]
        with np.load(unpack(case["weights"], scratch)) as arrays:
            self.weights = [torch.from_numpy(array).to(device) for array in arrays.values()]
        self.x = torch.randn(case["input_shape"], generator=torch.Generator().manual_seed(0)).to(device)
        self.expected: Tensor = self.bind(torch.float64)()

    def bind(
        self, dtype: torch.dtype, layout: torch.memory_format = torch.contiguous_format
    ) -> Callable[[], Tensor]:
        def convert(tensor: Tensor) -> Tensor:
            tensor = tensor.to(dtype) if tensor.is_floating_point() else tensor
            return tensor.contiguous(memory_format=layout) if tensor.ndim == self.x.ndim else tensor

        call = partial(self.forward, None, *map(convert, [*self.weights, self.x]))
        return lambda: call()[0]

    def error_of(self, y: Tensor) -> float:
        return float((y.to(self.expected) - self.expected).norm() / self.expected.norm())


def verdict(error: float, bound: float) -> Record:
    return {"verdict": "ok" if error <= bound else "WRONG", "error": error}


def describe_machine(_: Path) -> Record:
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU: a rehearsal on the CPU"
    return {
        "verdict": "ok",
        "message": f"{gpu}; {len(os.sched_getaffinity(0))} CPU threads; PyTorch {torch.__version__}",
    }


def check_module(case: Record, variant: Record, scratch: Path) -> Record:
    device = best_device() if case["is_timed"] else torch.device("cpu")
    model = EagerModel(case, scratch, device)
    y = torch.empty(model.expected.shape, device=device)
    stream = torch.cuda.current_stream().cuda_stream if device.type == "cuda" else None
    try:
        module = kiln.load(unpack(variant["module"], scratch), stream=stream)
    except kiln.UnavailableError as error:
        # A machine may lack OpenCL, and Turing lacks these types.
        is_optional = variant["target"] != "cuda" or variant["precision"] in ("tf32", "bf16")
        return {"verdict": "skipped" if is_optional else "FAILED", "message": str(error)}
    binding = module.bind({"input": model.x}, {"output": y})
    errors = []
    for _ in range(2):  # The second run replays a CUDA graph.
        y.fill_(torch.nan)
        binding.run()
        errors.append(model.error_of(y))
    is_one_layer = variant["precision"] == "fp32" and case["group"] not in ("default", "suite")
    result = verdict(
        float(np.max(errors)), FP32_LAYER_BOUND if is_one_layer else MODEL_BOUNDS[variant["precision"]]
    )
    if case["group"] == "mma":
        result |= {"input": model.x.tolist(), "weight": model.weights[0].tolist(), "output": y.tolist()}
    if case["is_timed"]:
        result["ms"] = median_ms(binding.run, device)
        result["kernels"] = [
            {"name": kernel["name"], "impl": kernel["impl"], "config": kernel["config"], "ms": ms}
            for kernel, ms in zip(module.metadata["kernels"], binding.profile(), strict=True)
        ]
    return result


def as_graph(run: Callable[[], Tensor], device: torch.device) -> Callable[[], object]:
    if device.type != "cuda":
        return run
    # A capture must find cuDNN tuned and its workspaces made, by runs on a stream other than the default.
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(3):
            run()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run()
    return lambda: graph.replay()


def time_pytorch(case: Record, precision: str, scratch: Path) -> Record:
    """The faster of the two layouts, with autotuned cuDNN. Its error shows that strict fp32 was strict."""
    device = best_device()
    model = EagerModel(case, scratch, device)
    torch.backends.cudnn.benchmark = True
    if hasattr(torch.backends.cuda.matmul, "fp32_precision"):  # From PyTorch 2.9.
        for settings in (torch.backends.cudnn.conv, torch.backends.cuda.matmul):
            settings.fp32_precision = "tf32" if precision == "tf32" else "ieee"
    else:
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = precision == "tf32"
    results = []
    for layout in {torch.contiguous_format, CHANNELS_LAST.get(model.x.ndim, torch.contiguous_format)}:
        run = model.bind(torch.float16 if precision == "fp16" else torch.float32, layout)
        error = model.error_of(run())
        results.append(
            {"error": error, "layout": str(layout), "ms": median_ms(as_graph(run, device), device)}
        )
    return {"verdict": "ok", **min(results, key=lambda result: result["ms"])}


def time_on_cpu(case: Record, engine: str, threads: int, scratch: Path) -> Record:
    model = EagerModel(case, scratch, best_device())
    x, y = model.x.cpu().numpy(), np.full(model.expected.shape, np.nan, np.float32)
    run: Callable[[], object]
    if engine == "kiln":
        module = kiln.load(unpack(case["cpu_module"], scratch), threads=threads)
        run = module.bind({"input": x}, {"output": y}).run
    else:
        run = Session(
            unpack("libonnxruntime.so.xz", scratch), unpack(case["model"], scratch), threads, x, y
        ).run
    ms = median_ms(run, torch.device("cpu"))
    return {**verdict(model.error_of(torch.from_numpy(y)), MODEL_BOUNDS["fp32"]), "ms": ms}


def sanitize(tool: str, scratch: Path) -> Record:
    sanitizer = shutil.which("compute-sanitizer", path=f"{os.environ['PATH']}:/usr/local/cuda/bin")
    if sanitizer is None:
        return {"verdict": "skipped", "message": "compute-sanitizer comes with the CUDA Toolkit"}
    command: list[str | Path] = [
        sanitizer,
        "--tool",
        tool,
        "--error-exitcode",
        "1",
        "--target-processes",
        "all",
    ]
    command += [sys.executable, BUNDLE / "check.py", "--sanitized", "-o", scratch]
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    return (
        {"verdict": "FAILED", "message": result.stdout[-LONGEST_MESSAGE:]}
        if result.returncode
        else {"verdict": "ok"}
    )


def measure_trials(case: Record, trials: Record, scratch: Path) -> Record:
    runner = BUNDLE / "runner"
    libraries = os.pathsep.join(filter(None, [os.environ.get("LD_LIBRARY_PATH"), str(runner)]))
    for name, packed in trials["modules"].items():
        unpack(packed, scratch).rename(scratch / name)
    subprocess.run(
        [runner / "kiln-measure", "--repeat", str(TRIAL_REPEATS), *sorted(scratch.glob("trial*.so"))],
        env={**os.environ, "LD_LIBRARY_PATH": libraries},
        check=True,
    )
    results = {file.name: file.read_text() for file in scratch.glob("*.so.json")}
    measured = {
        "case": case["name"],
        "model": case["model"],
        "flags": trials["flags"],
        "list": trials["list"],
    }
    return {"verdict": "ok", "measurements": {**measured, "results": results}}
