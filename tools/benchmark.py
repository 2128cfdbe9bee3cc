#!/usr/bin/env python3
"""Times Kiln against ONNX Runtime and OpenVINO on ONNX test cases such as models/export.py writes.

The speed-up is over the faster of the two in fp32. OpenVINO also runs with its default precision where that
is another, as bf16 is on a processor that has it. Each engine's error stands beside its time.

A machine's speed drifts and an engine's idle workers spin, so the engines take turns, each in a fresh
process. A figure is the median over the rounds. `tools/bootstrap python` makes the environment this needs.

With --against-generic the rival is Kiln's own generic kernels, on the target that --kiln-flags names.
"""

import argparse
import ctypes
import importlib
import json
import math
import multiprocessing
import os
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass
from functools import cache, partial
from pathlib import Path
from types import ModuleType
from typing import TypeAlias, TypeVar

import numpy as np
import onnx

KILN = "Kiln"
GENERIC = "Generic"
FP32_PEERS = ("ONNX Runtime", "OpenVINO")
MEGABYTE = 1e6
MINIMUM_RUNS = 3

T = TypeVar("T")
Tensors: TypeAlias = dict[str, np.ndarray]
Inference: TypeAlias = Callable[[Tensors], Sequence[np.ndarray]]


class BenchmarkError(Exception):
    """A case that cannot be measured."""


@dataclass(frozen=True)
class Case:
    """A model, and the files that hold its inputs and expected outputs, by tensor name."""

    name: str
    model: Path
    inputs: dict[str, Path]
    outputs: dict[str, Path]


@dataclass(frozen=True)
class Timing:
    median_ms: float
    load_ms: float
    # For a peer, the growth of its resident memory during inference.
    activation_bytes: int
    relative_error: float


@dataclass(frozen=True)
class Build:
    module: Path
    seconds: float
    peak_bytes: int
    module_bytes: int
    relative_error: float


@dataclass(frozen=True)
class Result:
    name: str
    model_bytes: int
    builds: dict[str, Build]
    rounds: dict[str, list[Timing]]

    def median(self, engine: str, figure: str = "median_ms") -> float:
        return statistics.median(float(getattr(timing, figure)) for timing in self.rounds[engine])

    def speedup(self, engine: str = KILN) -> float:
        rivals = [GENERIC] if GENERIC in self.rounds else FP32_PEERS
        return min(self.median(rival) for rival in rivals if rival in self.rounds) / self.median(engine)


def in_fresh_process(function: Callable[[], T]) -> T:
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function).result()


def load_case(folder: Path) -> Case:
    model = folder / "model.onnx"
    data = folder / "test_data_set_0"
    if not model.is_file() or not data.is_dir():
        raise BenchmarkError("expected model.onnx and test_data_set_0 in this folder")
    graph = onnx.load(model, load_external_data=False).graph
    weights = {initializer.name for initializer in graph.initializer}
    input_names = [value.name for value in graph.input if value.name not in weights]
    return Case(
        folder.resolve().name,
        model,
        inputs={name: data / f"input_{index}.pb" for index, name in enumerate(input_names)},
        outputs={value.name: data / f"output_{index}.pb" for index, value in enumerate(graph.output)},
    )


def load_tensors(files: Mapping[str, Path]) -> Tensors:
    return {name: onnx.numpy_helper.to_array(onnx.load_tensor(file)).copy() for name, file in files.items()}


# Each peer is imported only in the process that times it, and before its clock starts.


def import_onnx_runtime() -> Callable[[Path, int], Inference]:
    import onnxruntime

    onnxruntime.disable_telemetry_events()

    def create_session(model: Path, threads: int) -> Inference:
        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads = threads
        session = onnxruntime.InferenceSession(str(model), settings, providers=["CPUExecutionProvider"])
        return lambda inputs: session.run(None, inputs)

    return create_session


def openvino_module() -> ModuleType:
    # Importing OpenVINO reports usage over the network unless this package is unavailable.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    return importlib.import_module("openvino")


def openvino_defaults_to_f32() -> bool:
    openvino = openvino_module()
    return bool(openvino.Core().get_property("CPU", "INFERENCE_PRECISION_HINT") == openvino.Type.f32)


def import_openvino(precision: Mapping[str, str]) -> Callable[[Path, int], Inference]:
    openvino = openvino_module()

    def create_session(model: Path, threads: int) -> Inference:
        settings = {
            **precision,
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_NUM_THREADS": threads,
            # Otherwise it uses fewer threads than asked where two share a core.
            "ENABLE_HYPER_THREADING": threads > physical_core_count(),
        }
        request = openvino.Core().compile_model(str(model), "CPU", settings).create_infer_request()
        return lambda inputs: request.infer(inputs, share_inputs=True, share_outputs=True).to_tuple()

    return create_session


PEERS: dict[str, Callable[[], Callable[[Path, int], Inference]]] = {
    "ONNX Runtime": import_onnx_runtime,
    "OpenVINO": partial(import_openvino, {"INFERENCE_PRECISION_HINT": "f32"}),
    "OpenVINO default": partial(import_openvino, {}),
}


@cache
def distinct_peers() -> Sequence[str]:
    return FP32_PEERS if in_fresh_process(openvino_defaults_to_f32) else list(PEERS)


def physical_core_count() -> int:
    siblings = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    files = [Path(siblings.format(cpu)) for cpu in os.sched_getaffinity(0)]
    return len({file.read_text() if file.exists() else file for file in files})


def resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def elapsed_ms(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return (time.perf_counter() - start) * 1e3


def relative_error(case: Case, outputs: Sequence[np.ndarray]) -> float:
    """The largest relative L2 error among the outputs."""
    errors = []
    for actual, (name, expected) in zip(outputs, load_tensors(case.outputs).items(), strict=True):
        if actual.shape != expected.shape:
            raise BenchmarkError(f"output '{name}' has shape {actual.shape}, not {expected.shape}")
        difference = np.subtract(actual, expected, dtype=np.float64)
        errors.append(np.linalg.norm(difference) / (np.linalg.norm(expected.astype(np.float64)) or 1.0))
    return float(np.max(errors))


def time_peer(peer: str, case: Case, threads: int, seconds: float) -> Timing | None:
    """None if the peer cannot load the model, as OpenVINO cannot a 3-D GridSample."""
    create_session = PEERS[peer]()
    inputs = load_tensors(case.inputs)
    start = time.perf_counter()
    try:
        infer = partial(create_session(case.model, threads), inputs)
    except Exception as refusal:  # Each peer has exceptions of its own.
        print(f"{peer} cannot load {case.name}: {refusal}", file=sys.stderr)
        return None
    load_ms = (time.perf_counter() - start) * 1e3

    # Memory that loading freed would otherwise be reused for activations without showing as growth.
    ctypes.CDLL(None).malloc_trim(0)
    resident_before = resident_bytes()
    # ONNX Runtime plans its memory in the first run and allocates that plan in the second.
    error = relative_error(case, infer())
    ctypes.CDLL(None).malloc_trim(0)
    infer()
    samples: list[float] = []
    deadline = time.perf_counter() + seconds
    while len(samples) < MINIMUM_RUNS or time.perf_counter() < deadline:
        samples.append(elapsed_ms(infer))
    growth = max(0, resident_bytes() - resident_before)
    return Timing(statistics.median(samples), load_ms, growth, error)


def compile_module(case: Case, module: Path, options: argparse.Namespace, flags: str) -> Build:
    command = [
        options.kiln,
        "compile",
        case.model,
        "-o",
        module,
        *shlex.split(f"{flags} {options.kiln_flags}"),
    ]
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=sys.stderr) as process:
        _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - start
    if status != 0:
        raise BenchmarkError("kiln compile failed")
    error = in_fresh_process(partial(measure_error, case, module, options))
    return Build(module, seconds, usage.ru_maxrss * 1024, module.stat().st_size, error)


def run_module(verb: str, case: Case, module: Path, options: argparse.Namespace, *flags: str) -> str:
    command = [options.kiln, verb, module, "--threads", str(options.threads), *flags]
    for name, file in case.inputs.items():
        command += ["--input", f"{name}={file}"]
    result = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    if result.returncode != 0:
        raise BenchmarkError(f"kiln {verb} failed")
    return result.stdout


def measure_error(case: Case, module: Path, options: argparse.Namespace) -> float:
    archive = module.with_suffix(".npz")
    run_module("run", case, module, options, "-o", str(archive))
    with np.load(archive) as outputs:
        return relative_error(case, [outputs[name] for name in case.outputs])


def time_module(case: Case, build: Build, options: argparse.Namespace) -> Timing:
    report = json.loads(
        run_module("bench", case, build.module, options, "--json", "--seconds", str(options.seconds))
    )
    return Timing(report["median_ms"], report["load_ms"], report["activation_bytes"], build.relative_error)


def benchmark(folder: Path, options: argparse.Namespace) -> Result:
    # A child's peak memory starts from its parent's, so this process must never hold a model.
    case = in_fresh_process(partial(load_case, folder))
    flags = {KILN: "", **{f"{KILN} {extra}": extra for extra in options.also}}
    if options.against_generic:
        flags[GENERIC] = "--force-impl generic"
    with tempfile.TemporaryDirectory(prefix="kiln-benchmark-") as scratch:
        builds = {
            engine: compile_module(case, Path(scratch) / f"module{index}.so", options, flags[engine])
            for index, engine in enumerate(flags)
        }
        engines = [*builds] if options.against_generic else [*builds, *distinct_peers()]
        rounds: dict[str, list[Timing]] = {}
        for index in range(options.rounds):
            first = index % len(engines)
            for engine in engines[first:] + engines[:first]:
                timing = (
                    time_module(case, builds[engine], options)
                    if engine in builds
                    else in_fresh_process(partial(time_peer, engine, case, options.threads, options.seconds))
                )
                if timing is not None:
                    rounds.setdefault(engine, []).append(timing)
            engines = list(rounds)
            if not {GENERIC, *FP32_PEERS} & set(rounds):
                raise BenchmarkError("no peer can load it")
            times = ", ".join(f"{engine} {rounds[engine][-1].median_ms:.2f} ms" for engine in engines)
            print(f"{case.name}, round {index + 1}: {times}", file=sys.stderr)
    return Result(case.name, case.model.stat().st_size, builds, rounds)


def speed_cells(result: Result) -> dict[str, str]:
    return {
        **{f"{engine} (ms)": f"{result.median(engine):.2f}" for engine in result.rounds},
        **{
            f"{engine} speed-up": f"{result.speedup(engine):.2f}x"
            for engine in result.builds
            if engine != GENERIC
        },
    }


def error_cells(result: Result) -> dict[str, str]:
    return {f"{engine} error": f"{result.median(engine, 'relative_error'):.1e}" for engine in result.rounds}


def compilation_cells(result: Result) -> dict[str, str]:
    return {
        "Compile (s)": f"{result.builds[KILN].seconds:.1f}",
        "Compile peak (MB)": f"{result.builds[KILN].peak_bytes / MEGABYTE:.0f}",
        "Model (MB)": f"{result.model_bytes / MEGABYTE:.1f}",
        **{
            f"{engine} module (MB)": f"{build.module_bytes / MEGABYTE:.1f}"
            for engine, build in result.builds.items()
        },
    }


def footprint_cells(result: Result) -> dict[str, str]:
    cells = {f"{engine} load (ms)": f"{result.median(engine, 'load_ms'):.1f}" for engine in result.rounds}
    for engine in result.rounds:
        cells[f"{engine} activations (MB)"] = f"{result.median(engine, 'activation_bytes') / MEGABYTE:.1f}"
    return cells


def markdown_table(results: Sequence[Result], cells: Callable[[Result], dict[str, str]]) -> str:
    headings = list(dict.fromkeys(heading for result in results for heading in cells(result)))
    rows = [["Model", *headings], ["---", *["---:"] * len(headings)]]
    rows += [[result.name, *(cells(result).get(heading, "-") for heading in headings)] for result in results]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def save_figures(results: Sequence[Result], options: argparse.Namespace) -> None:
    settings = {key: getattr(options, key) for key in ("threads", "seconds", "kiln_flags")}
    cases = [{**asdict(result), "speedup": result.speedup()} for result in results]
    options.json.write_text(json.dumps({**settings, "cases": cases}, indent=2, default=str) + "\n")


def draw_chart(results: Sequence[Result], path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    # Text stays text and identifiers stay fixed, so the file is small and its diffs are too.
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "kiln"})
    figure = Figure(figsize=(6.4, 0.9 + 0.28 * len(results)), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(
        range(len(results)),
        [result.speedup() for result in results],
        tick_label=[result.name for result in results],
        color="#c8552b",
    )
    axes.bar_label(bars, fmt="%.2fx", padding=3)
    axes.axvline(1, color="#444444", linestyle="--", linewidth=0.8)
    axes.invert_yaxis()
    axes.margins(x=0.12)
    axes.spines[["top", "right"]].set_visible(False)
    rival = (
        "the generic kernels" if GENERIC in results[0].rounds else f"the faster of {' and '.join(FP32_PEERS)}"
    )
    axes.set_xlabel(f"Speed-up over {rival}")
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="+", type=Path, metavar="CASE_DIR")
    parser.add_argument("--rounds", type=int, default=3, help="turns that each engine takes (default: 3)")
    parser.add_argument("--seconds", type=float, default=2.0, help="length of a turn (default: 2)")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)), help="default: all")
    parser.add_argument(
        "--kiln", type=Path, default=Path(__file__).resolve().parent.parent / "build/bin/kiln"
    )
    parser.add_argument("--kiln-flags", default="", help="for kiln compile, as in --kiln-flags='-O 2'")
    parser.add_argument(
        "--also",
        action="append",
        default=[],
        metavar="FLAGS",
        help="time another module too, as in --also='--precision fp16'",
    )
    parser.add_argument("--against-generic", action="store_true", help="instead of the other engines")
    parser.add_argument(
        "--max-error", type=float, default=1e-4, help="fail if the first module is above this (default: 1e-4)"
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="save every round's figures")
    parser.add_argument("--chart", type=Path, metavar="FILE.svg", help="draw the speed-ups")
    options = parser.parse_args()
    if min(options.rounds, options.seconds, options.threads) <= 0:
        parser.error("--rounds, --seconds and --threads must be positive")
    options.kiln = options.kiln.absolute()
    if not options.kiln.is_file():
        parser.error(f"{options.kiln} is missing; run tools/bootstrap build")
    return options


def main() -> int:
    options = parse_options()
    results = []
    failures = []
    for folder in options.cases:
        try:
            result = benchmark(folder, options)
        except (BenchmarkError, OSError) as error:
            failures.append(f"{folder}: {error}")
            continue
        results.append(result)
        own_error = result.builds[KILN].relative_error
        if math.isnan(own_error) or own_error > options.max_error:
            failures.append(f"{folder}: relative error {own_error:.1e} is above {options.max_error}")

    if results:
        tables = (
            markdown_table(results, cells)
            for cells in (speed_cells, error_cells, compilation_cells, footprint_cells)
        )
        print("\n\n".join(tables))
        if options.json:
            save_figures(results, options)
        if options.chart:
            draw_chart(results, options.chart)
    for failure in failures:
        print(f"error: {failure}", file=sys.stderr)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
