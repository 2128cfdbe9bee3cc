"""The manual is true: its commands run, and the dumps, flags, paths and links that it names exist.

A block of `sh` is run. A block of `console` needs a download, a device or much time, and is not.
"""

import re
import unittest
from pathlib import Path

import numpy as np
from workbench import BUILD, SOURCE, Workbench, needs_x86

PAGES = [SOURCE / "README.md", *sorted((SOURCE / "docs").glob("*.md"))]
needs_nvrtc = unittest.skipUnless((BUILD / "cuda-sim").exists(), "needs NVRTC")


def blocks(page: str, language: str) -> list[str]:
    return re.findall(rf"^```{language}\n(.*?)^```", (SOURCE / page).read_text(), re.M | re.S)


def prose(page: Path) -> str:
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S)


def anchors(page: Path) -> set[str]:
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def excerpt_pattern(line: str) -> str:
    """In an excerpt, `...` stands for any text, and `%name` for any value."""
    parts = re.split(r"( ?\.\.\. ?|%\w+)", line.strip())
    return "".join(
        ".*" if "..." in part else r"%\S+?" if part[:1] == "%" else re.escape(part) for part in parts
    )


@needs_x86
class Commands(Workbench):
    def run_page(self, page: str) -> None:
        np.save("x.npy", self.layer.x)
        Path("models").symlink_to(SOURCE / "models")
        Path("build").symlink_to(BUILD)
        scripts = blocks(page, "sh")
        self.assertTrue(scripts, f"{page} has no commands")
        self.shell("set -e\n" + "".join(scripts))

    def test_the_tour_shows_what_the_dumps_hold(self) -> None:
        self.run_page("docs/architecture.md")
        excerpts = blocks("docs/architecture.md", "text")
        self.assertTrue(excerpts)
        for excerpt in excerpts:
            heading, *lines = excerpt.splitlines()
            [dump] = Path().glob(heading.removeprefix("# "))
            unread = iter(dump.read_text().splitlines())
            for line in lines:
                self.assertTrue(
                    any(re.search(excerpt_pattern(line), text) for text in unread), f"{dump}: {line}"
                )

    @needs_nvrtc
    def test_readme(self) -> None:
        self.run_page("README.md")

    @needs_nvrtc
    def test_targets(self) -> None:
        self.run_page("docs/targets.md")

    @needs_nvrtc
    def test_gpu_checks(self) -> None:
        self.run_page("docs/gpu-checks.md")

    def test_builds(self) -> None:
        self.run_page("docs/builds.md")

    def test_command_line(self) -> None:
        self.run_page("docs/command-line.md")

    def test_cortex_m7(self) -> None:
        self.run_page("docs/cortex-m7.md")

    def test_cpu(self) -> None:
        self.run_page("docs/cpu.md")

    def test_debugging(self) -> None:
        self.run_page("docs/debugging.md")

    def test_tuning(self) -> None:
        self.run_page("docs/tuning.md")


class Names(Workbench):
    def test_the_manual_and_the_help_have_the_same_flags(self) -> None:
        commands = re.findall(r"^  ([a-z]+)  ", self.shell("kiln --help"), re.M)
        helps = "".join(self.shell(f"kiln {command} --help") for command in commands)
        offered = set(re.findall(r"--[a-z][a-z0-9-]+", helps)) - {"--help"}
        manual = "".join(page.read_text() for page in PAGES)
        self.assertEqual(offered - set(re.findall(r"--[a-z][a-z0-9-]+", manual)), set())
        listed = set(re.findall(r"`(--[a-z][a-z0-9-]+)", prose(SOURCE / "docs/command-line.md")))
        self.assertEqual(listed - offered - {"--help", "--version"}, set())

    def test_paths_exist(self) -> None:
        for page in set(PAGES) - {SOURCE / "docs/installing.md"}:  # Its paths are in the installed tree.
            for path in re.findall(r"`((?:lib|passes|backends|test|tools|cmake)/[\w./-]+)[` ]", prose(page)):
                with self.subTest(page=page.name, path=path):
                    self.assertTrue((SOURCE / path).exists())

    def test_links_lead_somewhere(self) -> None:
        for page in [*PAGES, SOURCE / "CHANGELOG.md"]:
            for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
                with self.subTest(page=page.name, link=f"{file}#{anchor}"):
                    target = page.parent / file if file else page
                    self.assertTrue(target.exists())
                    if anchor:
                        self.assertIn(anchor, anchors(target))
