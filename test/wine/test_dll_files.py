"""Modules for Windows, as files. Nothing here runs one."""

import json
import re
from pathlib import Path

from workbench import DEMO, Workbench, contents

import kiln

ONE_CPU = "--arch x86-64-v3"


class DllFiles(Workbench):
    def describe(self, module: str) -> dict:
        return json.loads(self.shell(f"kiln inspect {module} --json"))

    def test_every_spelling_gives_the_same_three_files(self) -> None:
        spellings = ("--os windows", "-o model.dll", "--target 'llvm -mtriple=x86_64-pc-windows-msvc'")
        for number, flags in enumerate(spellings):
            self.shell(f"mkdir {number} && cd {number} && LINK=-debug kiln compile ../model.onnx {flags}")
            self.assertEqual(contents(str(number)), contents("0"))
        self.assertEqual(sorted(contents("0")), ["model.dll", "model.h", "model.lib"])
        variants = [variant["target"] for variant in self.describe("0/model.dll")["variants"]]
        self.assertEqual(variants, ["cpu:x86-64", "cpu:x86-64-v3", "cpu:x86-64-v4"])
        self.shell("kiln compile model.onnx --arch x86-64")
        self.assertEqual(Path("model.h").read_text(), Path("0/model.h").read_text())

    def test_a_dll_needs_only_windows_and_names_itself(self) -> None:
        self.shell(f"kiln compile model.onnx {ONE_CPU} -o net.dll --name net --manifest net.json")
        tables = self.shell("llvm-objdump-19 --private-headers net.dll")
        self.assertEqual(re.findall(r"DLL [Nn]ame: (.*)", tables), ["kernel32.dll", "net.dll"])
        self.assertEqual(
            tables.partition("Ordinal      RVA  Name")[2].split()[2::3], ["kiln_module_api", "net_api"]
        )
        for flag in ("HIGH_ENTROPY_VA", "DYNAMIC_BASE", "NX_COMPAT"):
            self.assertIn(flag, tables)
        needs = json.loads(Path("net.json").read_text())["requirements"]
        self.assertEqual((needs["os"], needs["libraries"]), ("windows", ["kernel32.dll"]))
        self.assertRegex(self.shell("kiln inspect net.dll"), r"system +windows")
        self.shell(f"kiln compile model.onnx {ONE_CPU} -o scratch.dll --name net --soname net.dll")
        self.assertEqual(Path("scratch.dll").read_bytes(), Path("net.dll").read_bytes())

    def test_a_static_library_defines_one_symbol_and_probes_its_large_frames(self) -> None:
        self.shell(f"kiln compile '{DEMO}/model.onnx' --arch x86-64-v4 -o demo.lib --name demo")
        exported = self.shell("llvm-nm-19 --extern-only --defined-only --just-symbol-name demo.lib")
        self.assertEqual(exported.split(), ["module.o:", "demo_api"])
        code = self.shell("llvm-objdump-19 --disassemble --no-print-imm-hex demo.lib")
        self.assertIn("%zmm", code)
        self.assertIn("subq\t%rax, %rsp", code)  # What follows a probe.
        self.assertLess(max(map(int, re.findall(r"subq\t\$(\d+), %rsp", code))), 4096)

    def test_damage_and_cuts_show(self) -> None:
        self.shell(
            f"kiln compile model.onnx {ONE_CPU} -o good.dll && kiln compile model.onnx {ONE_CPU} -o s.lib"
        )
        self.shell("llvm-strip-19 good.dll -o stripped.dll && kiln verify good.dll stripped.dll s.lib")
        whole = Path("good.dll").read_bytes()
        for part, offset in (("code", 5000), ("weights", whole.index(self.layer.w[5, 5].tobytes()))):
            Path("bad.dll").write_bytes(whole[:offset] + bytes([whole[offset] ^ 1]) + whole[offset + 1 :])
            self.assert_refused("kiln verify bad.dll", f"its {part} do")
        for size in (100, len(whole) - 9000, len(whole) - 4090):
            Path("cut.dll").write_bytes(whole[:size])
            self.assert_refused("kiln inspect cut.dll", "cut short")

    def test_linux_says_which_system_it_is_for(self) -> None:
        module = kiln.compile("model.onnx", arch="x86-64", flags=["--os", "windows"])
        self.assertEqual(module.suffix, ".dll")
        self.assertRaisesRegex(kiln.UnavailableError, "is for Windows", kiln.load, module)
        self.assert_refused(f"kiln bench {module}", "is for Windows")

    def test_flags_and_names_must_agree(self) -> None:
        before = contents()
        for flags, words in {
            "--os windows -o m.so": "in .dll or .lib",
            "--os linux -o m.dll": "in .so or .a",
            "-o m.dll --arch neoverse-n1": "for x86-64 only",
            "-o m.lib --target cortex-m7": "no operating system",
            "-o m.dll --target 'llvm -mtriple=x86_64-linux-gnu'": "not a triple for windows",
            "-o m.dll --arch x86-64 --soname bin/m.dll": "without its folder",
        }.items():
            self.assert_refused(f"kiln compile model.onnx {flags}", words)
        self.assertEqual(contents(), before)

    def test_an_import_library_replaces_no_other_library(self) -> None:
        self.shell(f"kiln compile model.onnx {ONE_CPU} -o m.lib")
        self.assert_refused(f"kiln compile model.onnx {ONE_CPU} -o m.dll", "cannot write 'm.lib'")
        self.shell(f"rm m.lib && for i in 1 2; do kiln compile model.onnx {ONE_CPU} --os windows; done")
