"""The Python samples of each page run, in order, as they are written."""

import os
import re
import subprocess
import sys

import pytest
from helpers import ROOT

from kimi_k3.cli.main import main


@pytest.mark.parametrize(
    "page", ["README.md", "docs/usage.md", "docs/chat.md", "docs/demo.md", "docs/memory.md", "docs/training.md"]
)
def test_samples(page, tmp_path):
    samples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), flags=re.DOTALL)
    assert main(["attach", "demo", str(tmp_path / "my-k3")]) == 0
    settings = os.environ | {"HF_HOME": str(tmp_path / "hf"), "HF_HUB_OFFLINE": "1"}
    done = subprocess.run([sys.executable, "-c", "\n".join(samples)], cwd=tmp_path, env=settings, capture_output=True)
    assert done.returncode == 0 and done.stdout, done.stderr.decode()
