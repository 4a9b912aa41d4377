"""Every Python example in the README and the docs runs. Those of one page share their names."""

import os
import re
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parent.parent
EXAMPLE = re.compile(r"^```python\n(.*?)^```$", re.DOTALL | re.MULTILINE)
PAGES = [
    page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if "```python" in page.read_text("utf-8")
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    text, names = page.read_text("utf-8"), {"__name__": "__main__"}
    if "import torchrec" in text:
        pytest.importorskip("torchrec")
    if "OnDisk(" in text and not hasattr(os, "posix_fallocate"):
        pytest.skip("OnDisk needs posix_fallocate")
    examples = list(EXAMPLE.finditer(text))
    assert len(examples) == text.count("```python"), "an example is indented or not closed, and would not run"
    for example in examples:
        lines_above = "\n" * text.count("\n", 0, example.start(1))  # so that a traceback points into the page
        exec(compile(lines_above + example[1], str(page), "exec"), names)
