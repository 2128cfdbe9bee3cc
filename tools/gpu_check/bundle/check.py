#!/usr/bin/env python3
"""Checks this bundle's modules against PyTorch in float64, and times them against PyTorch and ONNX Runtime.

Jobs run on all cores, the most telling first, until the deadline; whatever is timed has the GPU alone. Each
result is added to results.jsonl as it comes, and the times to tables.md. Tuning trials, if the bundle has
any, go to measurements.json for `tools/gpu-check --import`.
"""

import argparse
import gc
import json
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import chain, product
from pathlib import Path

import checks
import stand_in
import timing
import torch
from isolation import Job, Record, run_jobs
from report import line_of, tables_of
from workspace import BUNDLE, Workspace

KINDS = ("check", "sanitize", "time", "baseline", "trials", "cpu")
STAND_IN = "kiln.torch"
# No turn on the GPU may take more of the whole time.
LONGEST_SHARE = 1 / 4


def name_of(variant: Record) -> str:
    return " ".join(filter(None, [variant["target"], variant["precision"], variant["impl"]]))


def check_jobs(cases: list[Record], space: Workspace) -> Iterator[Job]:
    # The timed networks take longest to compile.
    for case in sorted(cases, key=lambda case: not case["is_timed"]):
        job = partial(Job, "check", case["name"])
        for variant in case["variants"]:
            yield job(name_of(variant), partial(checks.check_module, case, variant, space))
        if case["group"] == "default":
            yield job("side stream", partial(checks.check_side_stream, case, case["variants"][0], space))


def sanitizer_jobs(cases: list[Record], space: Workspace) -> Iterator[Job]:
    for case, tool in product(cases, ("memcheck", "racecheck")):
        variants = [variant for variant in case["variants"] if variant["target"] == "cuda"]
        if case["group"] == "schedule" and variants:
            yield Job("sanitize", case["name"], tool, partial(checks.sanitize, case, variants, tool, space))


def timing_jobs(cases: list[Record], space: Workspace) -> Iterator[Job]:
    timed = [(case, variant) for case in cases if case["is_timed"] for variant in case["variants"]]
    for case, variant in timed:
        yield Job("time", case["name"], name_of(variant), partial(timing.time_module, case, variant, space))
    for case, variant in timed:
        run = partial(timing.time_baselines, case, variant["precision"], space)
        yield Job("baseline", case["name"], f"baselines {variant['precision']}", run)
    for case in cases:
        for variant in (variant for variant in case["variants"] if "trials" in variant):
            run = partial(checks.measure_trials, case, variant["trials"], space)
            yield Job("trials", case["name"], f"trials of {name_of(variant)}", run)


def cpu_jobs(cases: list[Record], space: Workspace) -> Iterator[Job]:
    most = len(os.sched_getaffinity(0))
    counts = [most, *(4**power for power in range(most.bit_length()) if 4**power < most)]
    for threads, case, engine in product(counts, cases, ("kiln", "onnxruntime")):
        if "cpu_variant" in case:
            run = partial(timing.time_on_cpu, case, engine, threads, space)
            yield Job("cpu", case["name"], f"{engine} on {threads}", run)


def then_free_memory(job: Job) -> Job:
    """PyTorch would keep it from the other workers."""

    def run() -> Iterator[Record]:
        yield from job.run()
        gc.collect()
        torch.cuda.empty_cache()

    return replace(job, run=run)


def chosen_jobs(cases: list[Record], only: set[str], space: Workspace) -> list[Job]:
    kinds, names = only & set(KINDS) or set(KINDS), only - set(KINDS)
    cases = [case for case in cases if not names or {case["group"], case["name"]} & names]
    uses = stand_in.USES if not names or STAND_IN in names else []
    jobs = chain(
        check_jobs(cases, space),
        (Job("check", STAND_IN, use.__name__, partial(stand_in.check_use, use, space)) for use in uses),
        sanitizer_jobs(cases, space),
        timing_jobs(cases, space),
        cpu_jobs(cases, space),
    )
    return [then_free_memory(job) for job in jobs if job.kind in kinds]


def run_and_report(jobs: list[Job], options: argparse.Namespace) -> list[Record]:
    start = time.monotonic()
    deadline = start + options.minutes * 60
    side_by_side = [Job("check", "machine", "", checks.describe_machine)]
    side_by_side += [job for job in jobs if job.kind != "cpu"]
    alone = [job for job in jobs if job.kind == "cpu"]
    results, measurements = [], []
    with (options.output / "results.jsonl").open("w") as log:
        for result in chain(run_jobs(side_by_side, options.jobs, deadline), run_jobs(alone, 1, deadline)):
            if "measurements" in result:
                measurements.append(result.pop("measurements"))
                (options.output / "measurements.json").write_text(json.dumps(measurements) + "\n")
            results.append(result | {"at_seconds": round(time.monotonic() - start, 1)})
            print(json.dumps(results[-1]), file=log, flush=True)
            print(line_of(result), flush=True)
            (options.output / "tables.md").write_text(tables_of(results))
    return results


def main() -> int:
    cases: list[Record] = json.loads((BUNDLE / "manifest.json").read_text())
    names = [*KINDS, *dict.fromkeys(case[key] for key in ("group", "name") for case in cases), STAND_IN]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only",
        nargs="+",
        choices=names,
        default=[],
        metavar="NAME",
        help=f"kinds of jobs, groups and cases: {', '.join(names)}",
    )
    parser.add_argument("--minutes", type=float, default=8, help="until the deadline (default: 8)")
    parser.add_argument(
        "-j", "--jobs", type=int, default=len(os.sched_getaffinity(0)), help="at once (default: one a core)"
    )
    parser.add_argument("-o", "--output", type=Path, default=Path(), metavar="FOLDER")
    options = parser.parse_args()
    if options.jobs < 1:
        parser.error("--jobs must be positive")

    # The workers fill the cores already.
    torch.set_num_threads(1)
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    torch.set_grad_enabled(False)
    gc.freeze()  # So that collecting after each job does not walk all of PyTorch.
    with tempfile.TemporaryDirectory(prefix="kiln-gpu-check-") as folder:
        space = Workspace(Path(folder), 1 + int(options.minutes * 60 * LONGEST_SHARE))
        if not (jobs := chosen_jobs(cases, set(options.only), space)):
            parser.error("those cases have no jobs of those kinds")
        options.output.mkdir(parents=True, exist_ok=True)
        results = run_and_report(jobs, options)
    bad = [result for result in results if result["verdict"] not in ("ok", "skipped")]
    print(f"\n{tables_of(results)}{len(bad)} of {len(results)} jobs were wrong, failed or late")
    return 1 if bad else 0


if __name__ == "__main__":
    sys.exit(main())
