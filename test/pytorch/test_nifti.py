"""kiln-segment on the forms that NIfTI files come in, and on broken ones."""

import gzip
import json
import os
import pty
import shutil
import signal
import struct
import subprocess
import tempfile
from pathlib import Path

import nibabel
import numpy as np
from nibabel import Nifti1Image, Nifti2Image
from workbench import BUILD, Workbench, contents, noise, parse

import kiln

AFFINE = np.array([[-0.8, 0, 0, 10], [0, -0.9, 0, 20], [0, 0, 2, -30], [0, 0, 0, 1]])
CT = (noise(21, 17, 9) * 30 + 120).clip(1, 250).round()
LABELS = {"background": 0, 'the "liver"': 1, "lesion": 2, "all": [1, 2]}


def image(values=CT, dtype=np.int16, kind=Nifti1Image, affine=AFFINE, order="<"):
    made = kind(values.astype(dtype), affine, kind.header_class(endianness=order), dtype=dtype)
    made.set_qform(affine, "scanner")
    made.set_sform(affine, "scanner")
    return made


def patched(offset, form, *values):
    data = bytearray(image().to_bytes())
    struct.pack_into(form, data, offset, *values)
    return bytes(data)


def labels_in(path):
    return np.asanyarray(nibabel.load(path).dataobj)


class Bench(Workbench):
    @classmethod
    def setUpClass(cls):
        """The filters are not symmetric, so any other order or direction of the axes gives other labels."""
        folder = Path(cls.enterClassContext(tempfile.TemporaryDirectory()))

        def make(name, channels, **keys):
            model = parse(
                f"(float[1, {channels}, 8, 8, 8] x) => (float[1, 3, 8, 8, 8] y)"
                "{ y = Conv<pads = [1, 1, 1, 1, 1, 1]>(x, w) }",
                w=noise(3, channels, 3, 3, 3),
            )
            scan = {"channels": [{"shift": 120, "scale": 30}] * channels, "spacing": [1.5, 1, 1], **keys}
            (folder / "scan.json").write_text(json.dumps(scan))
            return kiln.compile(model, folder / name, window="nnunet", scan=folder / "scan.json")

        cls.one = make("one.so", 1, labels=LABELS)
        cls.two = make("two.so", 2, reader="nibabel", orientation="RAS")

    def setUp(self):
        super().setUp()
        Path("in").mkdir()

    def test_every_form_gives_the_labels_of_a_clean_file(self):
        forms = {
            np.dtype(dtype).name: image(dtype=dtype)
            for dtype in ("u1", "u2", "i4", "u4", "i8", "u8", "f4", "f8")
        }
        forms["clean"], forms["big_endian"] = image(), image(dtype="f4", order=">")
        forms["two"], forms["two_big_endian"] = image(kind=Nifti2Image), image(kind=Nifti2Image, order=">")
        forms["fourth_axis"], forms["extended"] = image(CT[..., None]), image()
        forms["extended"].header.extensions.append(nibabel.nifti1.Nifti1Extension("comment", b"Jane" * 99))
        forms["extended"].header["descrip"] = b"Jane"
        forms["scaled"] = image(CT - 128, dtype=np.int8)
        forms["scaled"].header.set_slope_inter(1, 128)
        forms["halved"] = image(CT * 2 + 6)
        forms["halved"].header.set_slope_inter(0.5, -3)
        forms["microns"] = image(affine=np.diag([1000, 1000, 1000, 1]) @ AFFINE)
        forms["microns"].header.set_xyzt_units("micron")
        forms["no_transform"] = image()
        forms["no_transform"].set_qform(None), forms["no_transform"].set_sform(None)
        for name, form in forms.items():
            nibabel.save(form, f"in/{name}_0000.nii.gz")
        for name, data in {
            "plain_0000.nii": image().to_bytes(),
            "misnamed_0000.nii": gzip.compress(image().to_bytes()),
            "Müller 1.5T.NII.GZ": gzip.compress(image().to_bytes()),
            "no_slope_0000.nii": patched(112, "<ff", 0, 0),
            "._clean_0000.nii.gz": b"what macOS leaves",
            "notes.txt": b"",
        }.items():
            Path("in", name).write_bytes(data)
        kiln.segment(self.one, "in", "out/labels", volumes=True)

        with kiln.load(self.one) as module:
            inputs = {"scan": CT.T[None].astype("f4"), "spacing": np.float32([2, 0.9, 0.8]).astype("f8")}
            expected = module.run(inputs)["labels"].T
        self.assertEqual(len(np.unique(expected)), 3)
        results = sorted(Path("out/labels").glob("*.gz"))
        self.assertEqual(len(results), len(forms) + 4)
        for result in results:
            with self.subTest(result.name):
                np.testing.assert_array_equal(labels_in(result), expected, strict=True)
                self.assertNotIn(b"Jane", gzip.decompress(result.read_bytes()))
                volumes = json.loads(Path(str(result).replace(".nii.gz", ".volumes.json")).read_text())
                self.assertEqual(list(volumes), list(LABELS))
                self.assertEqual(volumes["lesion"]["voxels"], np.sum(expected == 2))
                self.assertAlmostEqual(volumes["all"]["volume_ml"], np.sum(expected > 0) * 1.44e-3, 5)

    def test_both_transforms_are_kept_and_nan_is_background(self):
        values = np.where(CT > 170, 0, CT)
        scan = image(np.where(values == 0, np.nan, values), "f4")
        scan.set_sform(AFFINE + np.diag([0.1], 3), "aligned")
        nibabel.save(scan, "nan.nii")
        nibabel.save(image(values), "zero.nii")
        self.shell(
            f"kiln-segment {self.one} -i nan.nii -o a.nii && kiln-segment {self.one} -i zero.nii -o out"
        )
        np.testing.assert_array_equal(labels_in("a.nii"), labels_in("out/zero.nii.gz"))
        for key in ("pixdim", "qform_code", "sform_code", "quatern_d", "qoffset_z", "srow_x", "srow_z"):
            np.testing.assert_array_equal(nibabel.load("a.nii").header[key], scan.header[key])

    def test_channels_and_orientations(self):
        pair = [image(), image(CT[::-1])]
        turn = [[2, -1], [0, 1], [1, -1]]
        for number, channel in enumerate(pair):
            nibabel.save(channel, f"in/lps_{number:04}.nii.gz")
            nibabel.save(nibabel.as_closest_canonical(channel), f"in/ras_{number:04}.nii.gz")
            nibabel.save(channel.as_reoriented(turn), f"in/turned_{number:04}.nii.gz")
        nibabel.save(image(np.stack([CT, CT[::-1]], -1)), "in/stacked.nii.gz")
        self.shell(f"kiln-segment {self.two} -i in -o out")
        self.shell(f"kiln-segment {self.two} -i in/lps_0000.nii.gz -o out/first.nii.gz")
        expected = labels_in("out/ras.nii.gz")
        for name in ("lps", "turned", "stacked", "first"):
            found = nibabel.as_closest_canonical(nibabel.load(f"out/{name}.nii.gz"))
            np.testing.assert_array_equal(found.dataobj, expected)

    def test_each_broken_scan_is_named_and_the_others_run(self):
        whole = image().to_bytes()
        zipped = gzip.compress(whole)
        shifted = image(affine=AFFINE + np.diag([1], 3)).to_bytes()
        unplaced = patched(252, "<hh", 0, 0)
        broken = {
            "cut": ([whole, whole[:-1]], "cut_0001.nii: it is cut short"),
            "cut_zip": ([zipped[:-4], whole], "cut_zip_0000.nii: it is cut short"),
            "checksum": ([zipped[:-8] + bytes(4) + zipped[-4:], whole], "checksum_0000.nii: it is damaged"),
            "empty": ([b"", whole], "empty_0000.nii: it is cut short"),
            "text": ([b"text" * 999, whole], "text_0000.nii: it is not a NIfTI file"),
            "alone": ([whole], "alone_0000.nii: channel 1 is missing"),
            "second": ([None, whole], "second_0000.nii.gz: channel 0 is missing"),
            "three": ([whole] * 3, "three_0002.nii: the scan has 3 channels"),
            "size": ([whole, image(CT[1:]).to_bytes()], "size_0001.nii: its grid differs .* 20x17x9 voxels"),
            "spacing": ([whole, patched(80, "<f", 1)], "spacing_0001.nii: its grid differs .* spacing"),
            "moved": ([whole, shifted], "moved_0001.nii: its grid differs .* origin"),
            "flat": ([patched(88, "<f", 0), whole], "flat_0000.nii: its spacing along axis 3 is 0"),
            "huge": ([patched(42, "<hhh", *[32767] * 3), whole], "huge_0000.nii: its header claims .* GB"),
            "far": ([patched(80, "<f", 1e9)] * 2, "far_0000.nii: .*the resampled scan would be too large"),
            "complex": ([patched(70, "<h", 32), whole], "complex_0000.nii: its voxels are of type COMPLEX64"),
            "unplaced": ([unplaced] * 2, "unplaced_0000.nii: .* no usable qform or sform"),
        }
        for name, (files, _) in {**broken, "good": ([whole] * 2, "")}.items():
            for number, data in enumerate(files):
                if data is not None:
                    Path(f"in/{name}_{number:04}.nii").write_bytes(data)
        with self.assertRaises(kiln.KilnError) as raised:
            kiln.segment(self.two, "in", "out")
        for _, message in broken.values():
            self.assertRegex(str(raised.exception), f"in/{message}")
        self.assertEqual(os.listdir("out"), ["good.nii.gz"])

        Path("out/good.nii.gz").write_bytes(b"done")
        Path("in/cut_0001.nii").write_bytes(whole)
        self.assert_refused(f"kiln-segment {self.two} -i in -o out --skip-done", "15 of 16 scans failed")
        self.assertEqual(contents("out")["good.nii.gz"], b"done")
        self.assertEqual(labels_in("out/cut.nii.gz").shape, CT.shape)

    def test_nothing_is_lost_to_a_wrong_command(self):
        nibabel.save(image(), "in/a.nii.gz")
        Path("cut.so").write_bytes(self.one.read_bytes()[:20000])
        kiln.compile("model.onnx", "plain.so")
        Path("empty").mkdir()
        before = contents("in")
        for words, cause in [
            (f"{self.one} -i in -o in/.", "give -o another folder"),
            (f"{self.one} -i in/a.nii.gz -o in", "would replace the scan"),
            (f"{self.one} -i in/a.nii.gz -o ./in/a.nii.gz", "would replace the scan"),
            (f"{self.one} -i in/a.nii.gz -o in/a.nrrd", "as .nii.gz or .nii"),
            (f"{self.one} -i in -o in/b.nii.gz", "needs a folder"),
            (f"{self.one} -i empty -o out", "holds no scan"),
            (f"{self.one} -i missing -o out", "missing: there is no such file"),
            ("plain.so -i in -o out", "plain.so: it takes no scan"),
            ("model.onnx -i in -o out", "model.onnx: cannot load it"),
            ("cut.so -i in -o out", "cut short"),
        ]:
            with self.subTest(words):
                self.assert_refused(f"kiln-segment {words}", cause)
        self.assertEqual(contents("in"), before)

    def test_a_copy_beside_the_module_shows_progress_and_stops_cleanly(self):
        shutil.copy(BUILD / "bin/kiln-segment", ".")
        self.assertNotRegex(self.shell("ldd kiln-segment"), r"lib(?!c\.|m\.)\S+ =>")
        nibabel.save(image(affine=np.diag([10, 10, 20, 1]) @ AFFINE), "in/large.nii")  # 100,000 windows.
        reader, terminal = pty.openpty()
        command = ["./kiln-segment", self.one, "-i", "in", "-o", "out", "--threads", "1"]
        with subprocess.Popen(command, stderr=terminal) as child:
            shown = b""
            while b"%" not in shown:
                shown += os.read(reader, 100)
            child.send_signal(signal.SIGINT)
        os.close(reader), os.close(terminal)
        self.assertRegex(shown.decode(), r"\[1/1\] out/large.nii.gz: +\d%")
        self.assertEqual((child.returncode, os.listdir("out")), (130, []))
