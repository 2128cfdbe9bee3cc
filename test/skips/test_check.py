"""The rule on skips, on what CTest really reports."""

import sys
from pathlib import Path

from workbench import BUILD, SOURCE, Workbench

SKIPPING = """import unittest
class Some(unittest.TestCase):
    @unittest.skip("no room")
    def {}(self): pass
    def test_other(self): pass
"""


class Skips(Workbench):
    def check(self, test: str, status: int) -> str:
        Path("CTestTestfile.cmake").write_text(test)
        self.shell("ctest --output-junit report.xml")
        return self.shell(f"'{sys.executable}' '{SOURCE}/test/skips/check.py' report.xml", status)

    def test_a_test_program_may_skip_only_if_listed(self) -> None:
        test = 'add_test({0} sh -c "exit 77")\nset_tests_properties({0} PROPERTIES SKIP_RETURN_CODE 77)'
        self.assertIn("Some.Test skipped", self.check(test.format("Some.Test"), 1))
        self.check(test.format("Endurance.TheThreadPoolHasNoRace"), 0)

    def test_so_may_one_of_a_python_programs_tests(self) -> None:
        test = f'add_test(python "{SOURCE}/test/harness/run_python" "{BUILD}" "{Path.cwd()}/test_some.py")'
        for name, status in (("test_new", 1), ("test_weights_may_pass_four_gigabytes", 0)):
            Path("test_some.py").write_text(SKIPPING.format(name))
            self.check(test, status)
