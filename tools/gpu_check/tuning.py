"""Takes a bundle through the tuner's export and import, so that one run on a GPU yields tuning records."""

import json
import lzma
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

RECORDS = "records.jsonl"
# Every Linux has these, and they must match its own loader and driver.
SYSTEM_LIBRARIES = ("libc.", "libm.", "libstdc++.", "libgcc_s.")


def run_kiln(kiln: Path, *words: object) -> str:
    result = subprocess.run([kiln, *map(str, words)], capture_output=True, text=True)
    if result.returncode != 0:
        sys.exit(result.stderr)
    return (
        "".join(line for line in result.stderr.splitlines(keepends=True) if "warning" in line) + result.stdout
    )


def pack(file: Path, bundle: Path, name: str = "") -> str:
    name = f"{name or file.name}.xz"
    with file.open("rb") as source, lzma.open(bundle / name, "wb", preset=2) as packed:
        shutil.copyfileobj(source, packed)
    return name


def export_trials(
    kiln: Path, model: Path, flags: Sequence[str], count: int, bundle: Path, stem: str
) -> dict[str, Any]:
    """Starts from any records that the bundle already holds. Returns what the manifest says of the trials."""
    with tempfile.TemporaryDirectory(prefix="kiln-gpu-check-") as scratch:
        folder = Path(scratch)
        run_kiln(kiln, "tune", model, *flags, "--export", folder, "--trials", count, "-o", bundle / RECORDS)
        return {
            "flags": flags,
            "list": (folder / "trials.json").read_text(),
            "modules": {
                file.name: pack(file, bundle, f"{stem}.{file.name}") for file in sorted(folder.glob("*.so"))
            },
        }


def copy_runner(kiln: Path, bundle: Path) -> None:
    runner, folder = kiln.resolve().with_name("kiln-measure"), bundle / "runner"
    folder.mkdir(exist_ok=True)
    shutil.copy(runner, folder)
    for line in subprocess.run(
        ["ldd", runner], capture_output=True, text=True, check=True
    ).stdout.splitlines():
        name, arrow, path, *_ = *line.split(), ""
        if arrow == "=>" and not name.startswith(SYSTEM_LIBRARIES):
            shutil.copy(path, folder / name)


def import_measurements(kiln: Path, measurements: Path, bundle: Path) -> None:
    for entry in json.loads(measurements.read_text()):
        with tempfile.TemporaryDirectory(prefix="kiln-gpu-check-") as scratch:
            folder = Path(scratch)
            with lzma.open(bundle / entry["model"]) as packed, (folder / "model.onnx").open("wb") as model:
                shutil.copyfileobj(packed, model)
            (folder / "trials.json").write_text(entry["list"])
            for name, text in entry["results"].items():
                (folder / Path(name).name).write_text(text)
            print(entry["case"], *entry["flags"])
            print(
                run_kiln(
                    kiln,
                    "tune",
                    folder / "model.onnx",
                    *entry["flags"],
                    "--import",
                    folder,
                    "-o",
                    bundle / RECORDS,
                )
            )
    # Counted twice, a measurement would confirm itself.
    measurements.rename(measurements.with_suffix(".imported"))
    print(f"{bundle / RECORDS}: give it to kiln compile --tuning-records")
