#!/usr/bin/env python3
"""Prepares a bundle that checks and times Kiln on a GPU machine with only a driver, PyTorch and NumPy.

    tools/gpu-check -o bundle     here, in the environment of `tools/bootstrap python`
    python bundle/check.py        there
    tools/gpu-check --import measurements.json -o bundle     here again, after --tune

To rehearse without a GPU, run the second command with LD_LIBRARY_PATH=build/cuda-sim.
"""

import argparse
import hashlib
import json
import os
import platform
import shutil
import subprocess
import sys
import tempfile
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent.parent
sys.path.append(str(ROOT / "models"))

from cases import CASES, CPU_MODELS, DEFAULT_NAMES, FITS_ONLY_UNCOMPILED, Case, Variant  # noqa: E402
from packing import pack, pack_program, run_kiln, unpack  # noqa: E402
from tuning import export_trials, import_measurements  # noqa: E402

MIB = 2**20


def flags_of(case: Case, variant: Variant, options: argparse.Namespace) -> list[str]:
    flags = ["--target", variant.target, "--precision", variant.precision, *case.flags]
    if variant.target == "cuda" and options.arch:
        host = "aarch64" if "aarch64" in options.arch else ""
        flags += ["--arch", host if case.group == "default" else options.arch]
    if variant.impl:
        flags += ["--force-impl", variant.impl]
    return flags


def is_tuned(case: Case, variant: Variant, options: argparse.Namespace) -> bool:
    return variant.target == "cuda" and not variant.impl and bool({case.group, case.name} & set(options.tune))


def exports_folder() -> Path:
    """Exports are slow and owe nothing to the compiler, so they are kept until their own sources change."""
    sources = [HERE / name for name in ("cases.py", "exporting.py", "recorded.py")]
    digest = hashlib.sha256(torch.__version__.encode())
    for source in [*sources, *sorted(ROOT.glob("models/*.py"))]:
        digest.update(source.read_bytes())
    return ROOT / "build/gpu-check-exports" / digest.hexdigest()[:16]


def export_case(case: Case, folder: Path) -> dict[str, Any]:
    facts = folder / f"{case.name}.json"
    if not facts.exists():
        with tempfile.TemporaryDirectory(dir=folder) as scratch, torch.no_grad(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            torch.manual_seed(0)
            model, arrays, draft = (
                Path(scratch, case.name + suffix) for suffix in (".onnx", ".npz", ".json")
            )
            written = case.write(model, arrays) | {
                "model": pack(model, folder),
                "arrays": pack(arrays, folder),
            }
            draft.write_text(json.dumps(written))
            draft.rename(facts)
    return {
        "group": case.group,
        "name": case.name,
        "is_timed": case.is_timed,
        **json.loads(facts.read_text()),
    }


def add_case(case: Case, entry: dict[str, Any], exports: Path, options: argparse.Namespace) -> dict[str, Any]:
    """Puts its files into the bundle, and returns its entry in the manifest."""
    needs_model = options.with_compiler is not None
    with tempfile.TemporaryDirectory(prefix="kiln-gpu-check-") as scratch:
        model = Path(scratch, f"{case.name}.onnx")
        if not options.with_compiler or options.tune:
            unpack(exports / entry["model"], model)

        def add_module(name: str, flags: list[str]) -> dict[str, Any]:
            if not options.with_compiler:
                run_kiln(options.kiln, "compile", model, "-o", Path(scratch, name), *flags)
                pack(Path(scratch, name), options.output)
            return {"module": name, "flags": flags}

        entry["variants"] = []
        for index, variant in enumerate(case.variants):
            if variant.precision in ("tf32", "bf16") and "sm_75" in options.arch:
                continue
            stem, flags = f"{case.name}.{index}", flags_of(case, variant, options)
            entry["variants"].append(asdict(variant) | add_module(f"{stem}.so", flags))
            if is_tuned(case, variant, options):
                trials = export_trials(options.kiln, model, flags, options.trials, options.output, stem)
                entry["variants"][-1]["trials"], needs_model = trials, True
        if case.name in CPU_MODELS:
            entry["cpu_variant"] = add_module(f"{case.name}.cpu.so", ["--arch", options.cpu_arch])
            needs_model = True
    for key in ("arrays", "model") if needs_model else ("arrays",):
        shutil.copy(exports / entry[key], options.output)
    print(case.name, file=sys.stderr)
    return entry


def prepare_cases(cases: list[Case], options: argparse.Namespace) -> list[dict[str, Any]]:
    """Exports one case while the earlier ones compile."""
    exports = exports_folder()
    exports.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        added = [pool.submit(add_case, case, export_case(case, exports), exports, options) for case in cases]
        return [future.result() for future in added]


def check_size(bundle: Path, most: float) -> None:
    """The repository travels with the bundle."""
    sizes: Counter[str] = Counter()
    for file in bundle.rglob("*"):
        sizes[file.relative_to(bundle).parts[0].partition(".")[0]] += file.stat().st_size
    tracked = subprocess.check_output(["git", "ls-files", "-z"], cwd=ROOT, text=True).split("\0")
    repository = sum((ROOT / name).stat().st_size for name in tracked if (ROOT / name).is_file())
    summary = f"{bundle}: {sizes.total() / MIB:.1f} MiB, and the repository {repository / MIB:.1f}"
    if sizes.total() + repository > most * MIB:
        largest = ", ".join(f"{name} {size / MIB:.1f}" for name, size in sizes.most_common(5))
        sys.exit(
            f"error: {summary}, over --most-mib {most:g}; leave cases out with --only. The largest: {largest}"
        )
    print(f"{summary}; copy it to the GPU machine and run its check.py")


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    names = sorted({case.group for case in CASES}) + [case.name for case in CASES]
    parser.add_argument("--only", nargs="+", choices=names, metavar="NAME", help=", ".join(names))
    parser.add_argument(
        "--with-compiler",
        type=Path,
        metavar="PROGRAM",
        help="carry this `kiln`, from a build with KILN_PORTABLE, and compile the modules there",
    )
    parser.add_argument(
        "--most-mib", type=float, default=64, help="for the bundle and the repository together (default: 64)"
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
        help="for the CPU modules (default: x86-64-v3,x86-64-v4, or neoverse-n1 for an Arm host)",
    )
    parser.add_argument("-o", "--output", type=Path, default=ROOT / "build/gpu-bundle", metavar="FOLDER")
    parser.add_argument("--kiln", type=Path, default=ROOT / "build/bin/kiln")
    options = parser.parse_args()
    for program in (options.kiln, options.with_compiler):
        if program is not None and not program.is_file():
            parser.error(f"{program} is missing; run tools/bootstrap build")
    if any(options.output.glob("*")) and not (options.output / "check.py").exists():
        parser.error(f"{options.output} holds something other than a bundle; name another folder")
    if options.trials < 1:
        parser.error("--trials must be positive")
    if (
        (options.tune or options.with_compiler)
        and "aarch64" in options.arch
        and platform.machine() != "aarch64"
    ):
        parser.error("--tune and --with-compiler carry this machine's programs; prepare on the host's family")
    if options.measurements and not options.measurements.is_file():
        parser.error(f"{options.measurements} is missing, or has been imported already")
    is_arm = "aarch64" in (platform.machine(), *options.arch.split(","))
    options.cpu_arch = options.cpu_arch or ("neoverse-n1" if is_arm else "x86-64-v3,x86-64-v4")
    return options


def main() -> None:
    options = parse_options()
    if options.measurements:
        import_measurements(options.kiln, options.measurements, options.output)
        return
    options.output.mkdir(parents=True, exist_ok=True)
    for source, name in [(HERE / "bundle", ""), (ROOT / "tools/python/kiln", "kiln")]:
        shutil.copytree(
            source, options.output / name, ignore=shutil.ignore_patterns("__pycache__"), dirs_exist_ok=True
        )
    for stale in options.output.glob("*.xz"):
        stale.unlink()
    names = set(options.only or DEFAULT_NAMES)
    if not options.only and not options.with_compiler:
        names.remove(FITS_ONLY_UNCOMPILED)
    manifest = prepare_cases([case for case in CASES if {case.group, case.name} & names], options)
    (options.output / "manifest.json").write_text(json.dumps(manifest, indent=2) + "\n")
    if options.with_compiler:
        pack_program(options.with_compiler, "kiln", options.output)
    if options.tune:
        pack_program(options.kiln.resolve().with_name("kiln-measure"), "kiln-measure", options.output)
    check_size(options.output, options.most_mib)


if __name__ == "__main__":
    main()
