"""Makes `import kimi_k3` give this checkout, for the tests and for the processes that they start.

What is installed does not matter then. In particular, a folder `kimi_k3` that an earlier install left in
site-packages cannot hide an editable install.
"""

import importlib.util
import sys
from pathlib import Path

spec = importlib.util.spec_from_file_location("kimi_k3", Path(__file__).resolve().parents[2] / "__init__.py")
sys.modules["kimi_k3"] = package = importlib.util.module_from_spec(spec)
spec.loader.exec_module(package)
