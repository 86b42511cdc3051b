"""The manual's examples run, and what it points to exists."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])


def each_page(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


def python_of(markdown):
    """A page's ```python blocks as one program, each line keeping its number."""
    lines, indent = [], None
    for line in markdown.splitlines():
        fence = line.strip().startswith("```")
        lines.append("" if fence or indent is None else line[indent:])
        if fence:
            indent = line.index("`") if line.strip() == "```python" else None
    return "\n".join(lines) + "\n"


def test_only_python_blocks_are_taken():
    page = "text\n```sh\nmake\n```\n- item\n  ```python\n  if x:\n      y\n  ```\nend"
    assert python_of(page) == "\n" * 6 + "if x:\n    y\n\n\n"


@pytest.mark.ci
@each_page([page for page in PAGES if python_of(page.read_text()).strip()])
def test_the_examples_run(page, tmp_path):
    script = tmp_path / f"example_{page.stem.replace('-', '_')}.py"
    script.write_text(python_of(page.read_text()))
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    result = subprocess.run(
        [sys.executable, script], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, f"line numbers are those of {page.name}:\n{result.stderr}"


@each_page(PAGES)
def test_relative_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "code", page.read_text(), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


@each_page(PAGES)
def test_make_targets_exist(page):
    named = set(re.findall(r"(?:^|`)make ([a-z][a-z-]*)(?=`|$| +[A-Z#])", page.read_text(), re.M))
    assert named <= set(re.findall(r"^([a-z-]+):", (ROOT / "Makefile").read_text(), re.M))
