"""What a build in CI relies on: the same bytes, the manifest, the depfile and the kernel cache."""

import hashlib
import json
import os
import shutil
import unittest
from pathlib import Path

import numpy as np
import onnx
from workbench import BUILD, DEMO, Layer, Workbench, contents, noise, parse

HAS_NVRTC = (BUILD / "cuda-sim").exists()


def sha256(path: str) -> str:
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()


def entries() -> dict[str, int]:
    """An entry that is written again is a new file."""
    return {entry.name: entry.stat().st_ino for entry in Path("cache").iterdir()}


class Reproducibility(Workbench):
    def check(self, model: Path, flags: str, extension: str) -> None:
        results = []
        one_core = f"taskset -c {min(os.sched_getaffinity(0))}"
        for name, launcher in (
            ("a", "LC_ALL=C"),
            ("b ü", f"LC_ALL=C.UTF-8 TZ=Asia/Tokyo TMPDIR=$PWD {one_core}"),
        ):
            Path(name).mkdir()
            source = Path(shutil.copy(model, f"{name}/{name}.onnx")).resolve()
            os.utime(source, (len(name), len(name)))
            outputs = f"-o '{name}/{name}{extension}' --manifest '{name}/{name}.json'"
            self.shell(f"{launcher} kiln compile '{source}' {outputs} {flags}")
            results.append({Path(file).suffix: sha256(f"{name}/{file}") for file in os.listdir(name)})
        self.assertEqual(results[0], results[1])
        self.assertLessEqual({extension, ".h", ".json"}, set(results[0]))

    def test_a_shared_module_for_a_cpu(self) -> None:
        self.check(DEMO / "model.onnx", "--separate-weights", ".so")

    def test_a_static_one_for_opencl(self) -> None:
        self.check(DEMO / "model.onnx", "--target opencl", ".a")

    @unittest.skipUnless(HAS_NVRTC, "needs NVRTC")
    def test_one_for_cuda(self) -> None:
        self.check(Path("model.onnx"), "--target cuda --arch sm_80 -O1", ".so")


class BuildFiles(Workbench):
    def setUp(self) -> None:
        super().setUp()
        model = parse(
            "(float[n, 64] x, float[1] k) => (float[n, 64] y) { a = MatMul(x, w)  y = Mul(a, k) }",
            w=noise(64, 64),
        )
        Path("my models").mkdir()
        onnx.save(model, "my models/net.onnx", save_as_external_data=True, location="w #1$.bin")
        np.save("k.npy", noise(1))
        Path("records.jsonl").touch()
        self.shell(
            "kiln compile 'my models/net.onnx' --const k=k.npy --tuning-records records.jsonl --dim n=2 "
            "--manifest net.json --depfile net.d"
        )

    def test_a_constants_path_may_hold_an_equals_sign(self) -> None:
        np.save("rate=1.npy", np.load("k.npy"))
        self.shell("kiln compile 'my models/net.onnx' --const k=rate=1.npy --dim n=2 -o other.so")
        self.assertEqual(Path("other.so").read_bytes(), Path("net.so").read_bytes())

    def test_the_manifest_has_the_sources_and_the_needs(self) -> None:
        manifest = json.loads(Path("net.json").read_text())
        external = [{"name": "w #1$.bin", "sha256": sha256("my models/w #1$.bin")}]
        self.assertEqual(
            manifest["model"], {"sha256": sha256("my models/net.onnx"), "external_data": external}
        )
        self.assertEqual(manifest["constants"], [{"name": "k", "sha256": sha256("k.npy")}])
        self.assertEqual(manifest["tuning_records"], {"sha256": sha256("records.jsonl")})
        self.assertIn({"name": "--dim", "value": "n=2"}, manifest["options"])
        metadata = json.loads(self.shell("kiln inspect net.so --json"))
        for field in ("target", "requirements", "inputs", "outputs", "memory"):
            self.assertEqual(manifest[field], metadata[field])

    def test_ninja_reads_the_depfile(self) -> None:
        Path("build.ninja").write_text(
            "rule r\n  command = true\n  depfile = net.d\n  deps = gcc\nbuild net.so: r\n"
        )
        listed = self.shell("ninja >/dev/null && ninja -t deps").strip().splitlines()[1:]
        self.assertEqual(
            [line.strip() for line in listed],
            ["my models/net.onnx", "my models/w #1$.bin", "k.npy", "records.jsonl"],
        )

    def test_no_output_replaces_the_model_or_another_output(self) -> None:
        self.assert_refused("kiln compile model.onnx --manifest model.onnx", "this command reads it")
        self.assert_refused("kiln compile model.onnx --depfile ./model.h", "both named")


class Cache(Workbench):
    def compile(self, flags: str = "") -> bytes:
        self.shell(f"kiln compile model.onnx {flags}")
        return Path("model.so").read_bytes()

    def check_new_weights_reuse_the_kernels(self, flags: str) -> None:
        self.compile(f"{flags} --cache-dir cache")
        kept = entries()
        self.assertTrue(kept)
        Layer(seed=2).save("model.onnx")
        self.assertTrue(self.compile(f"{flags} --cache-dir cache") == self.compile(flags))
        self.assertEqual(entries(), kept)

    def test_new_weights_reuse_cpu_kernels(self) -> None:
        self.check_new_weights_reuse_the_kernels("")

    @unittest.skipUnless(HAS_NVRTC, "needs NVRTC")
    def test_new_weights_reuse_cuda_kernels(self) -> None:
        self.check_new_weights_reuse_the_kernels("--target cuda --arch sm_80 -O1")

    def test_other_flags_get_their_own_kernels(self) -> None:
        for flags in ("--arch x86-64", "--arch x86-64-v2", "--arch aarch64", "--arch aarch64 --dim rows=2"):
            self.assertTrue(self.compile(f"{flags} --cache-dir cache") == self.compile(flags), flags)

    def test_a_damaged_entry_is_made_again(self) -> None:
        self.compile("-O1 --cache-dir other")
        [stranger] = contents("other").values()
        expected = self.compile("--cache-dir cache")
        [(name, good)] = contents("cache").items()
        flipped = good[:200] + bytes([good[200] ^ 1]) + good[201:]
        for damaged in (b"", good[:30], good[:-1], good + b"0:", flipped, stranger):
            Path("cache", name).write_bytes(damaged)
            self.assertTrue(self.compile("--cache-dir cache") == expected)
            self.assertTrue(contents("cache") == {name: good})

    def test_an_entry_that_cannot_be_written_is_left_out(self) -> None:
        expected = self.compile("--cache-dir cache")
        [entry] = Path("cache").iterdir()
        entry.unlink()
        entry.mkdir()
        self.assertTrue(self.compile("--cache-dir cache") == expected)
        self.assert_refused("kiln compile model.onnx --cache-dir model.onnx/cache", "another folder")

    def test_parallel_jobs_share_one(self) -> None:
        self.shell("seq 6 | KILN_CACHE_DIR=cache xargs -P 6 -I N kiln compile model.onnx -o jobN.so")
        self.assertTrue({Path(f"job{job}.so").read_bytes() for job in range(1, 7)} == {self.compile()})
        self.assertEqual(len(entries()), 1)
