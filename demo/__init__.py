"""The toy model that ships with the package, and the script that trains it."""

from pathlib import Path

MODEL = Path(__file__).parent / "model"
