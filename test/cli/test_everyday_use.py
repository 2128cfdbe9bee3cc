"""What a new user types, and the files that they have."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import onnx
from workbench import SOURCE, Layer, Workbench, check_sums, noise, parse

import kiln


class Files(Workbench):
    def test_an_archive_may_hold_other_things_too(self) -> None:
        onnx.save(parse("(float[2] a, float[2] b) => (float[2] y) { y = Sub(a, b) }"), "two.onnx")
        self.shell("kiln compile two.onnx && kiln compile model.onnx")
        others = {"label": np.int64(3), "patient": "Ann", "notes": np.array({"k": 1}, object)}
        np.savez("two.npz", a=np.float32([5, 7]), b=np.float32([1, 2]), **others)
        np.savez_compressed("one.npz", **others, x=self.layer.x)
        os.rename("two.npz", "TWO.NPZ")
        self.shell("kiln run two.so --input TWO.NPZ -o out.npz")
        self.assertEqual(np.load("out.npz")["y"].tolist(), [4, 5])
        for argument in ("one.npz", "x=one.npz"):
            self.shell(f"kiln run model.so --input {argument} -o out.npz")
            self.layer.check(np.load("out.npz")["y"])
        self.assert_refused("kiln bench two.so --input one.npz", "it has no array 'a' or 'b'")

    def test_libraries_in_the_working_directory_are_not_loaded(self) -> None:
        Path("libstdc++.so.6").write_text("not a library")
        self.assertIn("wrote", self.shell("kiln compile model.onnx"))

    def test_a_path_may_hold_an_equals_sign(self) -> None:
        self.shell("kiln compile model.onnx")
        for folder in ("fold=0", "x=1"):
            Path(folder).mkdir()
            np.save(f"{folder}/x.npy", self.layer.x)
            for argument in (f"{folder}/x.npy", f"x={folder}/x.npy"):
                self.shell(f"kiln run model.so --input {argument} -o y.npy")
                self.layer.check(np.load("y.npy"))
        self.assert_refused("kiln run model.so --input fold=1/x.npy", "there is no file 'fold=1/x.npy'")

    def test_an_output_has_the_format_of_its_name(self) -> None:
        onnx.save(parse("(float[2] x) => (float[2] y, float[2] z) { y = Neg(x)  z = Abs(x) }"), "two.onnx")
        np.save("x.npy", noise(2))
        self.assert_refused(
            "kiln compile two.onnx && kiln run two.so --input x.npy -o y.npy", "end the name in .npz"
        )
        self.assert_refused("kiln run two.so --input x.npy -o y.csv", "cannot save outputs as .csv")

    def test_a_dump_may_be_named_in_capitals(self) -> None:
        self.shell("kiln compile model.onnx --dump-dir dump && cp dump/00-import.txt dump/EDITED.TXT")
        self.layer.check(kiln.load(kiln.compile("dump/EDITED.TXT")).run({"x": self.layer.x})["y"])
        self.assert_refused("cp dump/EDITED.TXT graph && kiln compile graph", "give it the extension .txt")

    def test_deep_nesting_is_named(self) -> None:
        def field(number: int, body: bytes) -> bytes:
            length, size = b"", len(body)
            while size >= 128:
                length, size = length + bytes([size % 128 + 128]), size // 128
            return bytes([number * 8 + 2]) + length + bytes([size]) + body

        for depth in (70, 1000, 5000):
            graph = b""
            for _ in range(depth):
                graph = field(1, field(4, b"If") + field(5, field(1, b"then_branch") + field(6, graph)))
            Path("deep.onnx").write_bytes(b"\x08\x0a" + field(7, graph) + field(8, b"\x10\x15"))
            self.assert_refused("kiln compile deep.onnx", "nest deeper than Kiln's limit")

    def test_the_header_shows_a_formula_as_it_is_and_a_name_as_text(self) -> None:
        model = parse("(float[n, m] x) => (float[?, ?] y) { y = Flatten<axis = 0>(x) }")
        model.graph.input[0].name = model.graph.node[0].input[0] = "*/ int oops; /* ??/"
        kiln.compile(model, "flat.so")
        self.assertIn('f32[1, "n * m"]', Path("flat.h").read_text())
        self.assertNotIn("oops", self.shell("clang-19 -Wall -Werror -trigraphs -E flat.h"))


class Linking(Workbench):
    def test_a_program_runs_from_any_folder(self) -> None:
        Path("app").mkdir()
        self.shell("kiln compile model.onnx -o app/first.so --name first --separate-weights")
        self.shell("kiln compile model.onnx -o app/second.so --name second --soname second.so")
        source = SOURCE / "test/harness/print_sums.c"
        self.shell(
            f"cd app && clang-19 -I. '{source}' -L. -l:first.so ./second.so -Wl,-rpath,'$ORIGIN' -o sums"
        )
        shutil.move("app", "moved")
        check_sums(self.shell("moved/sums"), self.layer, self.layer)

    def test_a_linked_module_finds_its_weights(self) -> None:
        Path("v2").mkdir()
        self.shell("kiln compile model.onnx -o v2/net.so --separate-weights && ln -s v2/net.so current.so")
        self.shell("kiln verify current.so && kiln bench current.so --seconds 0")
        kiln.compile(Layer(seed=2).model, "stale.so", flags=["--separate-weights"])
        os.rename("stale.weights", "current.weights")
        self.layer.check(kiln.load("current.so").run({"x": self.layer.x})["y"])


class MadeUpInputs(Workbench):
    def setUp(self) -> None:
        super().setUp()
        decoder = """(float[1, 2, past, 4] cache, float[1, 2, length, 4] x, float[1, total] mask)
            => (float[1, 2, ?, 4] y) {
            keys = Concat<axis = 2>(cache, x)  column = Transpose(mask)  y = Mul(keys, column) }"""
        onnx.save(parse(decoder), "decoder.onnx")

    def test_their_sizes_agree(self) -> None:
        self.shell("kiln compile decoder.onnx")
        verified = json.loads(self.shell("kiln verify decoder.onnx --json"))["results"][0]["sizes"]
        timed = json.loads(
            self.shell("kiln bench decoder.so --seconds 0 --json --dim past=7 --dim length=2")
        )["sizes"]
        self.assertEqual(verified["total"], verified["past"] + verified["length"])
        self.assertEqual(timed, {"past": 7, "length": 2, "total": 9})
        self.assert_refused("kiln bench decoder.so --dim lenght=2", "did you mean 'length'")

    def test_an_error_names_the_guesses_and_the_flag(self) -> None:
        onnx.save(
            parse("(float[n] x) => (float[7, 13] y) { y = Reshape(x, shape) }", shape=np.int64([7, 13])),
            "odd.onnx",
        )
        for command in ("verify odd.onnx", "compile odd.onnx && kiln bench odd.so"):
            self.assert_refused(f"kiln {command}", "made up with n=1; set a size with --dim")
        self.shell("kiln bench odd.so --seconds 0 --dim n=91")


class Verify(Workbench):
    def test_it_says_what_it_cannot_see(self) -> None:
        self.assertIn("cannot show a misread ONNX op", self.shell("kiln verify model.onnx"))
        self.assertNotIn("misread", self.shell(f"kiln verify '{SOURCE}/models/demo3d' -O1"))

    def test_it_accounts_for_every_kernel(self) -> None:
        graph = "(float[4, 9, 9] x) => (float[4, 9, 9] y) { y = MeanVarianceNormalization<axes = [1]>(x) }"
        onnx.save(parse(graph), "norm.onnx")
        names = [kernel["name"] for kernel in kiln.load(kiln.compile("norm.onnx")).metadata["kernels"]]
        result = json.loads(self.shell("kiln verify norm.onnx --kernels --json"))["results"][0]
        self.assertCountEqual(
            [kernel["name"] for kernel in result["kernels"] + result["unmeasured_kernels"]], names
        )
        text = self.shell("kiln verify norm.onnx --kernels")
        self.assertIn(result["unmeasured_kernels"][0]["name"], text.partition("Not measured alone")[2])

    def test_its_tolerance_follows_the_arithmetic(self) -> None:
        def tolerance(flags: str) -> float:
            return float(
                json.loads(self.shell(f"kiln verify model.onnx --json {flags}"))["results"][0]["tolerance"]
            )

        self.assertEqual(tolerance("--precision bf16 -O1"), 1e-4)
        self.assertEqual(tolerance("--precision tf32 -O1"), 1e-4)
        self.assertEqual(tolerance("--precision tf32 --force-impl int16"), 1e-2)

    def test_it_measures_kernels_whose_results_are_stored_as_halves(self) -> None:
        graph = """(float[64, 64] x) => (float[64, 64] y) {
            a = MatMul(x, u) b = Relu(a) c = MatMul(b, v) d = Relu(c) y = MatMul(d, w) }"""
        onnx.save(parse(graph, u=noise(64, 64), v=noise(64, 64), w=noise(64, 64)), "layers.onnx")
        result = json.loads(self.shell("kiln verify layers.onnx --precision bf16 --kernels --json"))
        errors = {each["tensor"]: each["error"] for each in result["results"][0]["kernels"]}
        self.assertEqual(list(errors), ["b", "d", "y"])
        # A bfloat has 8 bits, and the last result is stored in f32.
        for stored in "bd":
            self.assertTrue(2**-11 < errors[stored] < 2**-8, errors)
        self.assertLess(errors["y"], 2**-11)
