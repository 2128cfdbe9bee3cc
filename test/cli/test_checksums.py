"""Modules and weights that are not as they were written."""

import os
import shutil
from pathlib import Path

import numpy as np
from workbench import SOURCE, Layer, Workbench, needs_x86

import kiln


def flip(path: str, offset: int) -> None:
    data = bytearray(Path(path).read_bytes())
    data[offset] ^= 4
    Path(path).write_bytes(data)


class Checksums(Workbench):
    def offset_of(self, path: str, section: str) -> int:
        table = self.shell(f"llvm-readelf-19 --section-headers {path}")
        return int(table.partition(f" {section} ")[2].split()[2], 16)

    def test_damage_anywhere_shows(self) -> None:
        np.save("x.npy", self.layer.x)
        self.shell("kiln compile model.onnx -o good.so")
        self.assertIn("match their checksums", self.shell("kiln verify good.so && kiln inspect good.so"))
        self.layer.check(kiln.load("good.so", verify=True).run({"x": self.layer.x})["y"])
        whole = Path("good.so").read_bytes()
        # The last weight, one in the middle, both signs that there are checksums, and code that never runs.
        places = (
            -1,
            -5000,
            whole.rindex(b"KILNSUM"),
            whole.index(b"weights_checksum"),
            self.offset_of("good.so", ".eh_frame"),
        )
        for number, offset in enumerate(places):
            name = shutil.copy("good.so", f"bad{number}.so")
            flip(name, offset)
            for command in ("inspect", "inspect --json", "verify", "run --input x.npy", "bench"):
                self.assert_refused(f"kiln {command} {name}", "checksum")
            self.assertRaisesRegex(kiln.KilnError, "checksum", kiln.load, name)

    def test_damage_to_separate_weights_or_a_static_library_shows(self) -> None:
        self.shell("kiln compile model.onnx --separate-weights && kiln compile model.onnx -o static.a")
        self.shell("kiln verify model.so static.a")
        held = kiln.load("model.so", verify=True)
        shutil.copy("model.weights", "damaged")
        flip("damaged", 100)
        self.assertRaisesRegex(
            kiln.KilnError, "checksum", kiln.load, "model.so", weights="damaged", verify=True
        )
        self.layer.check(held.run({"x": self.layer.x})["y"])
        os.replace("damaged", "model.weights")
        flip("static.a", -100)
        for name in ("model.so", "static.a"):
            self.assert_refused(f"kiln inspect {name}", "checksum")

    def test_every_thread_checks_its_part_and_a_refusal_is_not_forgotten(self) -> None:
        layer = Layer(columns=70_001)
        for flags, victim in (([], "so"), (["--separate-weights"], "weights")):
            good = kiln.compile(layer.model, f"good_{victim}.so", flags=flags)
            layer.check(kiln.load(good, threads=3).run({"x": layer.x})["y"])
            for offset in (-100, -9_000_000, -17_000_000):
                name = f"bad{offset}_{victim}"
                for extension in {"so", victim}:
                    shutil.copy(good.with_suffix(f".{extension}"), f"{name}.{extension}")
                flip(f"{name}.{victim}", offset)
                for threads in (3, 1):
                    self.assertRaisesRegex(
                        kiln.KilnError, "checksum", kiln.load, f"{name}.so", threads=threads
                    )

    def test_a_stripped_module_is_not_damaged(self) -> None:
        self.shell("kiln compile model.onnx && llvm-strip-19 model.so && kiln verify model.so")

    @needs_x86
    def test_a_module_from_before_checksums_says_so(self) -> None:
        old = SOURCE / "test/formats/format1.module"
        self.assertIn("has no checksums", self.shell(f"kiln inspect '{old}'"))
        self.assertRaisesRegex(kiln.KilnError, "has no checksums", kiln.load, old, verify=True)
        self.assertEqual(kiln.load(old).run({"x": np.float32([[1, 1]])}).popitem()[1].tolist(), [[5, 0, 9]])

    def test_a_module_with_the_first_checksum_of_weights_is_still_checked(self) -> None:
        old = shutil.copy(SOURCE / "test/formats/first_checksums.module", "old.so")
        self.assertIn("match their checksums", self.shell("kiln verify old.so"))
        flip(old, -200)
        self.assert_refused("kiln verify old.so", "weights do not match")

    def test_every_load_checks_whose_weights_they_are(self) -> None:
        for name, layer in (("a", self.layer), ("b", Layer(seed=2))):
            kiln.compile(layer.model, f"{name}.so", flags=["--separate-weights"])
        held = kiln.load("a.so")
        self.assertRaisesRegex(kiln.UnavailableError, "cannot read", kiln.load, "a.so", weights="nowhere")
        self.assertRaisesRegex(
            kiln.UnavailableError, "another module", kiln.load, "a.so", weights="b.weights"
        )
        shutil.copy("a.weights", "kept")
        shutil.copy("b.weights", "a.weights")  # In place, under the mapping.
        self.assertRaisesRegex(kiln.UnavailableError, "another module", kiln.load, "a.so")
        self.assertRaisesRegex(kiln.UnavailableError, "overwritten", held.run, {"x": self.layer.x})
        self.layer.check(kiln.load("a.so", weights="kept").run({"x": self.layer.x})["y"])
