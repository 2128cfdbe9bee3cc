#!/usr/bin/env python3
"""Compares Kiln's answers and times with ONNX Runtime's on published models, in the forms people download.

Each model comes from the Hugging Face Hub by name and is compiled with no flags. Where a form is not
published, ONNX Runtime's own tools make it. `tools/bootstrap python` makes the environment this needs.
"""

import argparse
import json
import logging
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from published import CORPUS, Arrays, Entry

MODEL_BOUND = 1e-4
# Where a model magnifies rounding, Kiln may differ from ONNX Runtime by this many times its own difference.
SPREAD = 3
# An output of zeros has this error, so a bound as wide says nothing.
ERROR_OF_ZEROS = 1.0
# ONNX Runtime's threads spin for a while after a run.
SPIN_SECONDS = 0.1
MEGABYTE = 1e6


@dataclass(frozen=True)
class Row:
    name: str
    error: float
    bound: float
    file_bytes: int
    module_bytes: int
    kiln_ms: float
    runtime_ms: float

    def markdown(self) -> str:
        return (
            f"| {self.name} | {self.error:.1e} | {self.bound:.1e} | {self.file_bytes / MEGABYTE:.1f} "
            f"| {self.module_bytes / MEGABYTE:.1f} | {self.kiln_ms:.1f} | {self.runtime_ms:.1f} "
            f"| {self.runtime_ms / self.kiln_ms:.2f}x |"
        )


def open_session(
    model: Path | onnx.ModelProto, threads: int, *, as_oracle: bool = True
) -> onnxruntime.InferenceSession:
    """For a time, with its defaults. As an oracle, unoptimized and with 8-bit sums that cannot saturate."""
    settings = onnxruntime.SessionOptions()
    if as_oracle:
        settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        settings.add_session_config_entry("session.x64quantprecision", "1")
    settings.intra_op_num_threads = threads
    settings.log_severity_level = 3
    source = model if isinstance(model, Path) else model.SerializeToString()
    return onnxruntime.InferenceSession(source, settings, providers=["CPUExecutionProvider"])


def answers_of(session: onnxruntime.InferenceSession, inputs: Arrays) -> Arrays:
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(None, inputs), strict=True))


def relative_error(actual: Any, expected: Any) -> float:
    if actual.shape != expected.shape:
        return math.inf
    return float(np.linalg.norm(actual - expected.astype(np.float64)) / np.linalg.norm(expected))


def with_real_caches(session: onnxruntime.InferenceSession, inputs: Arrays) -> Arrays:
    """Noise is no key that a language model has seen, and makes it magnify rounding a hundredfold."""
    pasts = [name for name in inputs if name.startswith("past_key_values")]
    if not pasts or not (length := inputs[pasts[0]].shape[2]):
        return inputs
    ids = np.random.default_rng(1).integers(1000, 28000, (1, length))
    prompt = {"input_ids": ids, "attention_mask": np.ones_like(ids), "position_ids": np.arange(length)[None]}
    answers = answers_of(session, prompt | {name: inputs[name][:, :, :0] for name in pasts})
    return inputs | {name: answers[name.replace("past_key_values", "present")] for name in pasts}


def nudged(path: Path) -> onnx.ModelProto:
    """With each float weight moved by one unit in its last place, as another order of sums would."""
    fewest_elements = 32  # A smaller tensor may hold sizes or scales.
    model, random = onnx.load(path), np.random.default_rng(0)
    for tensor in model.graph.initializer:
        if tensor.data_type == onnx.TensorProto.FLOAT and math.prod(tensor.dims) >= fewest_elements:
            values = onnx.numpy_helper.to_array(tensor)
            towards = random.choice(np.array([-np.inf, np.inf], np.float32), values.shape)
            tensor.CopyFrom(onnx.numpy_helper.from_array(np.nextafter(values, towards), tensor.name))
    return model


def cut_open(path: Path, cuts: Sequence[str], inputs: Arrays, threads: int) -> tuple[onnx.ModelProto, Arrays]:
    """A model that returns those tensors, and goes on from ONNX Runtime's values of them; and its inputs."""
    model, declare = onnx.load(path), onnx.helper.make_tensor_value_info
    model.graph.output.extend(declare(name, onnx.TensorProto.FLOAT, None) for name in cuts)
    answers = answers_of(open_session(model, threads), inputs)
    given = {f"{name}.given": answers[name] for name in cuts}
    model.graph.input.extend(declare(name, onnx.TensorProto.FLOAT, given[name].shape) for name in given)
    for node in model.graph.node:
        node.input[:] = [f"{name}.given" if name in cuts else name for name in node.input]
    return model, inputs | given


def median_ms(session: onnxruntime.InferenceSession, inputs: Arrays, seconds: float) -> float:
    session.run(None, inputs)
    times: list[float] = []
    while len(times) < 3 or sum(times) < seconds:
        times.append(timeit.timeit(lambda: session.run(None, inputs), number=1))
    return statistics.median(times) * 1e3


class Comparison:
    """Of one entry. The module and what is known of it stay in the cache, so the steps can run apart."""

    def __init__(self, entry: Entry, options: argparse.Namespace) -> None:
        self.entry, self.options = entry, options
        self.model = entry.file(options.cache)
        self.module, self.errors = self.model.with_suffix(".so"), self.model.with_suffix(".errors.json")

    def kiln(self, *arguments: object) -> str:
        return subprocess.check_output([self.options.kiln, *map(str, arguments)], text=True)

    def on_inputs(self, command: str, module: Path, inputs: Arrays, *arguments: object) -> str:
        with tempfile.NamedTemporaryFile(suffix=".npz") as given:
            np.savez(given.name, **inputs)
            threads = "--threads", self.options.threads
            return self.kiln(command, module, "--input", given.name, *threads, *arguments)

    def worst_output(self, model: Path, module: Path, inputs: Arrays) -> tuple[float, float]:
        """The error and the bound of the output that comes nearest to its bound."""
        session = open_session(model, self.options.threads)
        inputs = with_real_caches(session, inputs)
        expected = answers_of(session, inputs)
        bounds = dict.fromkeys(expected, MODEL_BOUND)
        if self.entry.magnifies_rounding:
            other = answers_of(open_session(nudged(model), self.options.threads), inputs)
            for name, value in expected.items():
                if other[name].shape == value.shape:
                    bounds[name] = max(MODEL_BOUND, SPREAD * relative_error(other[name], value))
        with tempfile.TemporaryDirectory() as scratch:
            self.on_inputs("run", module, inputs, "-o", f"{scratch}/outputs.npz")
            with np.load(f"{scratch}/outputs.npz") as actual:
                pairs = [(relative_error(actual[name], expected[name]), bounds[name]) for name in expected]
        if vague := [name for name, bound in bounds.items() if bound >= ERROR_OF_ZEROS]:
            print(f"warning: {self.entry.name}: too sensitive to check: {', '.join(vague)}", file=sys.stderr)
        pairs = [pair for pair in pairs if pair[1] < ERROR_OF_ZEROS] or [(math.nan, ERROR_OF_ZEROS)]
        return max(pairs, key=lambda pair: math.inf if math.isnan(pair[0]) else pair[0] / pair[1])

    def check_run(self, inputs: Arrays) -> tuple[float, float]:
        if not self.entry.cuts:
            return self.worst_output(self.model, self.module, inputs)
        with tempfile.TemporaryDirectory() as scratch:
            model, module = Path(scratch, "cut.onnx"), Path(scratch, "cut.so")
            opened, inputs = cut_open(self.model, self.entry.cuts, inputs, self.options.threads)
            onnx.save(opened, model)
            self.kiln("compile", model, "-o", module)
            return self.worst_output(model, module, inputs)

    def check(self) -> None:
        self.errors.unlink(missing_ok=True)
        self.kiln("compile", self.model, "-o", self.module)
        errors = {run: self.check_run(inputs) for run, inputs in self.entry.runs().items()}
        self.errors.write_text(json.dumps(errors))

    def time(self) -> Iterator[Row]:
        """The engines take turns, so that a machine whose speed drifts is fair to both."""
        errors, seconds = json.loads(self.errors.read_text()), self.options.seconds
        session = open_session(self.model, self.options.threads, as_oracle=False)
        for run, inputs in self.entry.runs().items():
            ours, theirs = [], []
            for _ in range(self.options.rounds):
                time.sleep(SPIN_SECONDS)
                report = self.on_inputs("bench", self.module, inputs, "--json", "--seconds", seconds)
                ours.append(json.loads(report)["median_ms"])
                theirs.append(median_ms(session, inputs, seconds))
            error, bound = errors[run]
            sizes = self.model.stat().st_size, self.module.stat().st_size
            times = statistics.median(ours), statistics.median(theirs)
            yield Row(f"{self.entry.name} {run}".strip(), error, bound, *sizes, *times)


def parse_options() -> argparse.Namespace:
    root = Path(__file__).resolve().parent.parent
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="+", choices=["all", *CORPUS], metavar="NAME", help=", ".join(CORPUS))
    parser.add_argument("--kiln", type=Path, default=root / "build/bin/kiln")
    parser.add_argument("--cache", type=Path, default=root / "models/generated/corpus")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)), help="default: all")
    parser.add_argument("--seconds", type=float, default=0.5, help="of each engine's turn (default: 0.5)")
    parser.add_argument("--rounds", type=int, default=3, help="of turns (default: 3)")
    parser.add_argument(
        "--only", choices=["check", "time"], help="compile and compare, or time what was checked"
    )
    options = parser.parse_args()
    if not options.kiln.is_file():
        parser.error(f"{options.kiln} is missing; run tools/bootstrap build")
    if min(options.rounds, options.threads) < 1:
        parser.error("--rounds and --threads must be positive")
    return options


def main() -> int:
    options = parse_options()
    onnxruntime.disable_telemetry_events()
    logging.disable(logging.WARNING)  # The quantizers log every node.
    options.cache.mkdir(parents=True, exist_ok=True)
    print("| Model | Error | Bound | File (MB) | Module (MB) | Kiln (ms) | ONNX Runtime (ms) | Speed-up |")
    print("|---|" + "---:|" * 7)
    speedups, failures = [], []
    for name in CORPUS if "all" in options.names else options.names:
        try:
            comparison = Comparison(CORPUS[name], options)
            if options.only != "time" or not comparison.errors.exists():
                comparison.check()
            for row in comparison.time() if options.only != "check" else ():
                speedups.append(row.runtime_ms / row.kiln_ms)
                print(row.markdown(), flush=True)
        except subprocess.CalledProcessError as failure:
            failures.append(f"{name}: kiln {failure.cmd[1]} failed")
            continue
        except OSError as failure:  # As the Hub's errors are.
            failures.append(f"{name}: {failure}")
            continue
        for error, bound in json.loads(comparison.errors.read_text()).values():
            if not error <= bound:
                failures.append(f"{name}: relative error {error:.1e} is above {bound:.1e}")
    if speedups:
        print(f"\nGeometric mean of the speed-ups: {statistics.geometric_mean(speedups):.2f}x")
    for message in failures:
        print(f"error: {message}", file=sys.stderr)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
