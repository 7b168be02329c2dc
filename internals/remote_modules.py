"""Finishing transformers' import of an entry point. tests/training/test_trl.py pins why that is needed."""

import importlib
import sys


def bind_to_package(module_name: str) -> None:
    """Make a module an attribute of its package, as Python's own import does and transformers' does not.

    dill finds a class through those attributes, and else pickles it with all the code that it uses. datasets has dill
    hash the tokenizer for each `map`, which would then take half a minute.
    """
    package_name, _, name = module_name.rpartition(".")
    setattr(importlib.import_module(package_name), name, sys.modules[module_name])
