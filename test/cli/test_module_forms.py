"""Static libraries, separate weights, and modules for several CPUs."""

import json
import os
import shutil
import unittest
from pathlib import Path

import numpy as np
from workbench import BUILD, SOURCE, Layer, Workbench, check_sums, needs_x86, noise, save_large_model

import kiln

LINK = f"clang-19 -I. '{SOURCE}/test/harness/print_sums.c' -o sums"


class StaticLibraries(Workbench):
    def compile_both(self, first_flags: str = "", flags: str = "") -> tuple[Layer, Layer]:
        other = Layer(seed=2, columns=20)
        other.save("other.onnx")
        self.shell(f"kiln compile model.onnx -o first.a --name first {flags} {first_flags}")
        self.shell(f"kiln compile other.onnx -o second.a --name second {flags}")
        return self.layer, other

    def test_two_link_into_one_program(self) -> None:
        layers = self.compile_both()
        for flags in ("-fuse-ld=bfd", "-fuse-ld=lld -Wl,--gc-sections,--icf=all", "-static"):
            check_sums(self.shell(f"{LINK} first.a second.a {flags} && ./sums"), *layers)
        exported = self.shell("llvm-nm-19 --extern-only --defined-only --just-symbol-name first.a")
        self.assertEqual(exported.split(), ["module.o:", "first_api"])

    @unittest.skipUnless(Path("/usr/aarch64-linux-gnu/lib/libc.so").exists(), "needs libc6-dev-arm64-cross")
    def test_they_cross_compile(self) -> None:
        layers = self.compile_both(flags="--arch aarch64,neoverse-n1")
        self.shell(f"{LINK} first.a second.a --target=aarch64-linux-gnu -fuse-ld=lld")
        check_sums(self.shell("qemu-aarch64 -L /usr/aarch64-linux-gnu ./sums"), *layers)

    @unittest.skipUnless((BUILD / "cuda-sim").exists(), "needs the CUDA test driver")
    def test_they_may_be_for_a_gpu_and_have_separate_weights(self) -> None:
        layers = self.compile_both("--separate-weights", "--target cuda --arch sm_80 -O1")
        self.shell(f"{LINK} first.a second.a")
        check_sums(self.shell(f"LD_LIBRARY_PATH='{BUILD}/cuda-sim' ./sums first.weights"), *layers)
        self.assert_refused("./sums", "cannot read the weights")

    def test_inspect_reads_one_and_run_explains(self) -> None:
        self.shell("kiln compile model.onnx -o model.a --name net")
        self.assertEqual(json.loads(self.shell("kiln inspect model.a --json"))["name"], "net")
        self.assert_refused("kiln run model.a", "compile it to a .so")
        self.assert_refused("kiln compile model.onnx --name my-net", "such as my_net")


class SeparateWeights(Workbench):
    def setUp(self) -> None:
        super().setUp()
        Path("v1.0").mkdir()
        self.shell("kiln compile model.onnx -o v1.0/net.so --separate-weights")

    def test_the_module_maps_them_from_beside_itself(self) -> None:
        self.assertNotIn(Path("v1.0/net.weights").read_bytes()[:256], Path("v1.0/net.so").read_bytes())
        first, second = kiln.load("v1.0/net.so"), kiln.load("v1.0/net.so")
        self.assertEqual(Path("/proc/self/maps").read_text().count("net.weights"), 1)
        first.close()
        self.layer.check(second.run({"x": self.layer.x})["y"])
        second.close()
        self.assertNotIn("net.weights", Path("/proc/self/maps").read_text())

    def test_they_may_lie_elsewhere(self) -> None:
        shutil.move("v1.0/net.weights", "moved")
        self.assert_refused("kiln bench v1.0/net.so", "v1.0/net.weights")
        self.assertIn("in a separate file", self.shell("kiln inspect v1.0/net.so"))
        self.layer.check(kiln.load("v1.0/net.so", weights="moved").run({"x": self.layer.x})["y"])

    def test_a_pipe_has_no_place_for_them(self) -> None:
        self.assert_refused(
            "mkfifo pipe; cat pipe & kiln compile model.onnx -o pipe --separate-weights", "no folder"
        )

    def test_others_are_refused(self) -> None:
        kiln.compile(Layer(seed=2).model, "other.so", flags=["--separate-weights"])
        Path("cut").write_bytes(Path("v1.0/net.weights").read_bytes()[:-1])
        for weights in ("other.weights", "cut"):
            with self.assertRaisesRegex(kiln.UnavailableError, "cut short or belongs to another module"):
                kiln.load("v1.0/net.so", weights=weights)


@unittest.skipUnless(
    os.environ.get("KILN_LARGE_TESTS"), "needs KILN_LARGE_TESTS=1, and 10 GB of disk and of memory"
)
class LargeModules(Workbench):
    def test_weights_may_pass_four_gigabytes(self) -> None:
        rows, last = (1 << 24) + 1, noise(1, 64)
        save_large_model("large.onnx", rows, last, self.layer)
        for flags in ([], ["--separate-weights"]):
            with kiln.load(kiln.compile("large.onnx", "large.so", flags=flags)) as module:
                self.assertGreater(module.metadata["memory"]["weight_bytes"], 1 << 32)
                self.layer.check(np.maximum(module.run({"i": np.int64([rows - 1])})["y"], 0), last)
            self.assertIn("4.3 GB", self.shell("kiln inspect large.so"))
        self.assert_refused("kiln compile large.onnx -o large.a", "add --separate-weights")


@needs_x86
class SeveralCpus(Workbench):
    def test_a_module_runs_the_best_code_that_its_cpu_has(self) -> None:
        self.shell("kiln compile model.onnx --arch x86-64-v4,x86-64,x86-64-v3")
        listing = self.shell("llvm-objdump-19 -d model.so")
        self.assertTrue("%zmm" in listing and "%ymm" in listing)
        flags = Path("/proc/cpuinfo").read_text().split()
        best = "x86-64-v4" if "avx512bw" in flags else "x86-64-v3" if "avx2" in flags else "x86-64"
        module = kiln.load("model.so")
        self.assertEqual(module.metadata["target"], f"cpu:{best}")
        self.layer.check(module.run({"x": self.layer.x})["y"])

        described = json.loads(self.shell("kiln inspect model.so --json"))
        self.assertEqual(described["requirements"]["cpu_features"], [])
        self.assertEqual(len(described["variants"]), 3)

    @unittest.skipUnless(shutil.which("qemu-x86_64"), "needs qemu-user")
    def test_an_older_cpu_falls_back_or_is_told(self) -> None:
        np.save("x.npy", self.layer.x)
        run = f"qemu-x86_64 -cpu Nehalem '{BUILD}/bin/kiln' run model.so --input x=x.npy -o out.npz"
        self.shell(f"kiln compile model.onnx --arch x86-64-v3,x86-64-v2 && {run}")
        self.layer.check(np.load("out.npz")["y"])
        self.assert_refused(
            f"kiln compile model.onnx --arch x86-64-v3,x86-64-v4 && {run}", "this CPU lacks avx"
        )

    def test_variants_share_equal_weights(self) -> None:
        def weight_bytes(arch: str) -> int:
            return int(kiln.load(kiln.compile("model.onnx", arch=arch)).metadata["memory"]["weight_bytes"])

        self.assertEqual(weight_bytes("x86-64,x86-64-v2"), weight_bytes("x86-64"))

    def test_verify_checks_each_that_runs_here(self) -> None:
        report = json.loads(self.shell("kiln verify model.onnx --arch x86-64-v2,x86-64 --json"))
        self.assertEqual([result["target"] for result in report["results"]], ["cpu:x86-64", "cpu:x86-64-v2"])

    def test_a_list_must_make_sense(self) -> None:
        self.assert_refused("kiln compile model.onnx --arch x86-64,aarch64", "cannot share a module")
        self.assert_refused("kiln compile model.onnx --arch haswell,broadwell", "list only one")
        self.assert_refused("kiln compile model.onnx --arch haswell,", "empty name")
        self.assert_refused("kiln tune model.onnx --arch haswell,x86-64 -o r.jsonl", "one CPU at a time")
