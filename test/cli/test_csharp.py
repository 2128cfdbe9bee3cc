"""The example in C#."""

import shutil
import unittest

from workbench import SOURCE, Workbench, check_sums


@unittest.skipUnless(shutil.which("mcs"), "needs mono-mcs, which tools/bootstrap test installs")
class CSharp(Workbench):
    def test_the_example_runs_a_module_and_reports_its_errors(self) -> None:
        self.shell("kiln compile model.onnx -o libmodel.so")
        self.shell(f"mcs -unsafe -warnaserror '{SOURCE}/tools/example/RunModule.cs' -out:RunModule.exe")
        check_sums(self.shell("mono RunModule.exe 1 64"), self.layer)
        self.assert_refused("mono RunModule.exe 1 63", "error: input 'x'")
