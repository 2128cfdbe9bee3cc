"""Fails if a test skipped that allowed.txt does not list: check.py JUNIT.xml

The file is what `ctest --output-junit` writes. A Python test program reports its own skips in its output.
"""

import fnmatch
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree


def skipped_tests(report: ElementTree.Element) -> Iterator[str]:
    for test in report.iter("testcase"):
        if test.find("skipped") is not None or test.get("status") in ("notrun", "disabled"):
            yield test.attrib["name"]
        yield from re.findall(
            r"^(\w+) \(.*\)(?:\n.*)?? \.\.\. skipped ", test.findtext("system-out", ""), re.MULTILINE
        )


def main(path: str) -> int:
    lines = Path(__file__).with_name("allowed.txt").read_text().splitlines()
    allowed = [line.split()[0] for line in lines if line.strip() and not line.startswith("#")]
    unlisted = [
        name
        for name in skipped_tests(ElementTree.parse(path).getroot())
        if not any(fnmatch.fnmatchcase(name, pattern) for pattern in allowed)
    ]
    for name in unlisted:
        print(
            f"error: {name} skipped; install what it needs, or list it in test/skips/allowed.txt",
            file=sys.stderr,
        )
    return 1 if unlisted else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
