#!/usr/bin/env python3
"""Checks this bundle's modules against PyTorch in float64, and times them against PyTorch and ONNX Runtime.

The most telling jobs come first, each in a process of its own, until the deadline. Each result is added to
results.jsonl as it comes, and the times to tables.md. Tuning trials, if the bundle has any, come last, and go
to measurements.json for `tools/gpu-check --import`.
"""

import argparse
import json
import os
import sys
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import jobs
from isolation import Job, Record, run_isolated
from report import line_of, tables_of

# No one job may take more of the whole time.
LONGEST_SHARE = 1 / 5
Plan = Iterator[tuple[Record, Job]]


def name_of(variant: Record) -> str:
    return " ".join(filter(None, [variant["target"], variant["precision"], variant["impl"]]))


def gpu_jobs(case: Record, target: str) -> Plan:
    for variant in case["variants"]:
        if variant["target"] == target:
            yield {"case": case["name"], "job": name_of(variant)}, partial(jobs.check_module, case, variant)
    for precision in ("fp32", "fp16", "tf32") if case["is_timed"] and target == "cuda" else ():
        yield (
            {"case": case["name"], "job": f"pytorch {precision}"},
            partial(jobs.time_pytorch, case, precision),
        )


def cpu_jobs(case: Record) -> Plan:
    most = len(os.sched_getaffinity(0))
    for threads in [most, *(2**power for power in range(most.bit_length()) if 2**power < most)]:
        for engine in ("kiln", "onnxruntime"):
            facts = {"case": case["name"], "job": f"{engine} on {threads}", "threads": threads}
            yield facts, partial(jobs.time_on_cpu, case, engine, threads)


def all_jobs(cases: list[Record]) -> Plan:
    yield {"case": "machine", "job": ""}, jobs.describe_machine
    for case in cases:
        yield from gpu_jobs(case, "cuda")
    for case in cases:
        yield from cpu_jobs(case) if case["cpu_module"] else ()
    for case in cases:
        yield from gpu_jobs(case, "opencl")
        yield from gpu_jobs(case, "adreno")
    for tool in ("memcheck", "racecheck") if any(case["group"] == "schedule" for case in cases) else ():
        yield {"case": "schedule", "job": tool}, partial(jobs.sanitize, tool)
    for case in cases:
        for variant in (variant for variant in case["variants"] if "trials" in variant):
            facts = {"case": case["name"], "job": f"trials of {name_of(variant)}"}
            yield facts, partial(jobs.measure_trials, case, variant["trials"])


def run_until(plan: Plan, seconds: float, folder: Path) -> list[Record]:
    deadline = time.monotonic() + seconds
    results, measurements = [], []
    with (folder / "results.jsonl").open("w") as log:
        for facts, job in plan:
            allowed = min(deadline - time.monotonic(), seconds * LONGEST_SHARE)
            result = facts | (run_isolated(job, allowed) if allowed > 0 else {})
            if result.get("verdict") != "ok" and time.monotonic() >= deadline:
                result = facts | {"verdict": "not run", "message": "the deadline came; see --minutes"}
            if "measurements" in result:
                measurements.append(result.pop("measurements"))
                (folder / "measurements.json").write_text(json.dumps(measurements) + "\n")
            results.append(result)
            print(json.dumps(result), file=log, flush=True)
            print(line_of(result), flush=True)
            (folder / "tables.md").write_text(tables_of(results))
    return results


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", metavar="NAME", help="groups or cases, from manifest.json")
    parser.add_argument("--minutes", type=float, default=8, help="until the deadline (default: 8)")
    parser.add_argument("-o", "--output", type=Path, default=Path(), metavar="FOLDER")
    parser.add_argument("--sanitized", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    wanted = {"schedule"} if options.sanitized else set(options.only or ())
    cases: list[Record] = json.loads((jobs.BUNDLE / "manifest.json").read_text())
    cases = [case for case in cases if not wanted or {case["group"], case["name"]} & wanted]
    if not cases:
        parser.error("the bundle has no such case")

    plan = (job for case in cases for job in gpu_jobs(case, "cuda")) if options.sanitized else all_jobs(cases)
    options.output.mkdir(parents=True, exist_ok=True)
    results = run_until(plan, options.minutes * 60, options.output)
    print(f"\n{tables_of(results)}", end="")
    return 1 if any(result["verdict"] in ("WRONG", "FAILED") for result in results) else 0


if __name__ == "__main__":
    sys.exit(main())
