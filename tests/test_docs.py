"""The Python samples of each page run, in order, as they are written."""

import contextlib
import re

import pytest
from helpers import ROOT, python
from sample_pictures import noise
from serving import running

from kimi_k3.cli.main import main

PAGES = sorted(path for path in (ROOT / "README.md", *ROOT.glob("docs/*.md")) if "```python" in path.read_text())
PAGES.remove(ROOT / "docs" / "gpu.md")  # tests/gpu runs its samples.


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
@pytest.mark.slow
def test_samples(page, sighted, tmp_path, monkeypatch):
    code = "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), flags=re.DOTALL))
    monkeypatch.chdir(tmp_path)
    assert main(["attach", "demo", "my-k3"]) == main(["attach", str(sighted), "k3"]) == 0
    noise(90, 60).save("photo.jpg")
    with running() if "OpenAI(" in code else contextlib.nullcontext() as client:
        assert python("-c", code.replace("http://127.0.0.1:8000/v1", str(client.base_url)) if client else code)
