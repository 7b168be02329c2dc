"""The toy model that ships with the package, and the script that trains it.

`MODEL` is the model's folder. Importing this module must stay cheap, so it imports neither torch nor its submodules.
"""

from pathlib import Path

MODEL = Path(__file__).parent / "model"
