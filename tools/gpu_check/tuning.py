"""Takes a bundle through the tuner's export and import, so that one run on a GPU yields tuning records."""

import json
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from packing import pack, run_kiln, unpack

RECORDS = "records.jsonl"


def export_trials(
    kiln: Path, model: Path, flags: Sequence[str], count: int, bundle: Path, stem: str
) -> dict[str, Any]:
    """Starts from any records that the bundle already holds. Returns what the manifest says of the trials."""
    with tempfile.TemporaryDirectory(prefix="kiln-gpu-check-") as scratch:
        folder = Path(scratch)
        run_kiln(kiln, "tune", model, *flags, "--export", folder, "--trials", count, "-o", bundle / RECORDS)
        return {
            "stem": stem,
            "flags": flags,
            "list": (folder / "trials.json").read_text(),
            "modules": {
                file.name: pack(file, bundle, f"{stem}.{file.name}") for file in sorted(folder.glob("*.so"))
            },
        }


def import_measurements(kiln: Path, measurements: Path, bundle: Path) -> None:
    for entry in json.loads(measurements.read_text()):
        with tempfile.TemporaryDirectory(prefix="kiln-gpu-check-") as scratch:
            folder = Path(scratch)
            unpack(bundle / entry["model"], folder / "model.onnx")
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
