"""Draw docs/speed.svg from the README's table of speeds. This needs matplotlib."""

import re
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt

ROOT = Path(__file__).resolve().parents[1]
# A row has the task, our speed, llama.cpp's speed and the speed-up.
TABLE_ROW = re.compile(r"^\| (?P<task>.+?) \| [\d.]+ \| [\d.]+ \| (?P<speedup>[\d.]+)× \|$", re.MULTILINE)
# With a fixed salt and no date, the same table gives the same file.
STYLE: dict[Any, str] = {"svg.fonttype": "none", "svg.hashsalt": "speed", "font.family": "sans-serif"}
METADATA = {"Date": None, "Creator": None}


def main() -> None:
    rows = list(TABLE_ROW.finditer((ROOT / "README.md").read_text()))
    tasks = [row["task"] for row in rows]
    speedups = [float(row["speedup"]) for row in rows]
    with plt.rc_context(STYLE):
        figure, axes = plt.subplots(figsize=(8, 2.6), layout="constrained")
        bars = axes.barh(tasks, speedups, color="#3b6ea5")
        axes.bar_label(bars, fmt="%.1f×", padding=3)
        axes.axvline(1, color="black", linestyle="--", linewidth=1)
        axes.set_xlabel("Speed, with llama.cpp as 1")
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
        figure.savefig(ROOT / "docs" / "speed.svg", metadata=METADATA)


if __name__ == "__main__":
    main()
