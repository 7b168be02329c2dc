"""Draw docs/speed.svg from the README's table. It needs matplotlib."""

import re
from pathlib import Path

import matplotlib.pyplot as plt

ROOT = Path(__file__).resolve().parents[1]


def main() -> None:
    rows = re.findall(r"^\| (.+?) \| [\d.]+ \| [\d.]+ \| ([\d.]+)× \|$", (ROOT / "README.md").read_text(), re.MULTILINE)
    with plt.rc_context({"svg.fonttype": "none", "svg.hashsalt": "speed", "font.family": "sans-serif"}):
        figure, axes = plt.subplots(figsize=(8, 2.6), layout="constrained")
        bars = axes.barh([work for work, _ in rows], [float(ratio) for _, ratio in rows], color="#3b6ea5")
        axes.bar_label(bars, fmt="%.1f×", padding=3)
        axes.axvline(1, color="black", linestyle="--", linewidth=1)
        axes.set_xlabel("Speed, with llama.cpp as 1")
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
        figure.savefig(ROOT / "docs" / "speed.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
