"""A name that promises a format gets that format or an error, and a model in another form is named."""

from pathlib import Path

import numpy as np
import onnx
from workbench import Workbench, contents


class FileFormats(Workbench):
    def test_a_module_takes_no_name_of_another_format(self) -> None:
        before = contents()
        for name in ("m.exe", "m.dylib", "M.EXE", "m.o", "m.tar.gz", "other.onnx"):
            self.assert_refused(f"kiln compile model.onnx -o {name}", f"end '{name}' in .so or .a")
        self.assertEqual(contents(), before)
        for name, start in (("m.so.1", b"\x7fELF"), ("plain", b"\x7fELF"), ("M.A", b"!<ar")):
            self.shell(f"kiln compile model.onnx -o {name}")
            self.assertEqual(Path(name).read_bytes()[:4], start)

    def test_nor_do_the_outputs_of_a_run(self) -> None:
        np.save("x.npy", self.layer.x)
        self.shell("kiln compile model.onnx")
        for name in ("labels.nii.gz", "labels.nii", "y.png", "y.npy.gz", "y.h5"):
            self.assert_refused(f"kiln run model.so --input x.npy -o {name}", "in .npz or .npy")
            self.assertFalse(Path(name).exists())

    def test_other_forms_of_a_model_are_named(self) -> None:
        for form in ("onnxtxt", "textproto", "json"):
            onnx.save(self.layer.model, "text.onnx", format=form)
            self.assert_refused("kiln compile text.onnx", f"format='{form}'")
        Path("m.ort").write_bytes(b"\x14\0\0\0ORTM" + bytes(64))
        self.assert_refused("kiln compile m.ort", ".ort format")
        self.assert_refused("gzip model.onnx && kiln compile model.onnx.gz", "gzip")
