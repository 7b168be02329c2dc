"""Runs transformers' own `ModelTesterMixin` on our classes. tests/test_common_suite.py judges the results.

    python tests/common_suite.py FILE [PATTERN...]

FILE is transformers' `tests/test_modeling_common.py`. The last line of the standard output has the outcomes as JSON.
The suite changes global settings, so it gets a process of its own.
"""

import copy
import importlib.util
import io
import json
import re
import sys
import types
import unittest
from pathlib import Path

import torch
from make_checkpoint import PRESETS, config_json
from transformers.models.auto import modeling_auto

import kimi_k3

SMALL = {"num_hidden_layers": 2, "packed": False, "dtype": "float32", "num_experts": 4, "num_experts_per_token": 2}
# The suite looks a class's name up in these tables, to learn which labels it takes.
TASKS = {
    "MODEL_MAPPING_NAMES": ("KimiK3Model", "KimiK3MultimodalModel"),
    "MODEL_FOR_CAUSAL_LM_MAPPING_NAMES": ("KimiK3ForCausalLM", "KimiK3ForConditionalGeneration"),
    "MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES": ("KimiK3TextForSequenceClassification",),
    "MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES": ("KimiK3TextForTokenClassification",),
}


def import_suite(path):
    """The file imports mixins for exporting and generating, which the source distribution lacks. They stay empty."""
    package = "transformers_tests"
    sys.modules[package] = types.ModuleType(package)
    for name, mixin in re.findall(r"^from (\.\S+) import (\w+)$", path.read_text(), re.MULTILINE):
        module = sys.modules[package + name] = types.ModuleType(package + name)
        setattr(module, mixin, type(mixin, (), {}))
    spec = importlib.util.spec_from_file_location(f"{package}.{path.stem}", path)
    suite = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(suite)
    return suite


class VisionKeys(dict):
    """Our `vision_config` is a dict. The suite sets epsilons on it, which only a batch with images would feel."""


class Inputs:
    """What the suite calls a model tester: a config with one KDA and one MLA layer, and a batch for it."""

    batch_size = 2
    seq_length = 7
    is_training = True

    def __init__(self, is_whole):
        self.is_whole = is_whole
        config = self.get_config().get_text_config()
        self.hidden_size = config.hidden_size
        self.num_hidden_layers = config.num_hidden_layers
        self.num_attention_heads = config.num_attention_heads

    def get_config(self):
        keys = copy.deepcopy(config_json(PRESETS["tiny"] | SMALL))
        keys["vision_config"] = VisionKeys(keys["vision_config"])
        return kimi_k3.KimiK3Config(**keys) if self.is_whole else kimi_k3.KimiK3TextConfig(**keys["text_config"])

    def prepare_config_and_inputs_for_common(self):
        ids = torch.randint(1, 100, (self.batch_size, self.seq_length), generator=torch.Generator().manual_seed(0))
        mask = torch.ones_like(ids)
        mask[0, :2] = 0
        return self.get_config(), {"input_ids": ids, "attention_mask": mask}


def make_case(suite, name, is_whole, class_names):
    class Case(suite.ModelTesterMixin, unittest.TestCase):
        all_model_classes = tuple(getattr(kimi_k3, name) for name in class_names)
        model_tester = Inputs(is_whole)
        test_all_params_have_gradient = False  # Some experts are not chosen, and the batch has no image.

    Case.__qualname__ = name
    return Case


def name_of(test):
    """Name a test, or the test that a subtest belongs to."""
    return getattr(test, "test_case", test).id().removeprefix("__main__.")


def main(path, *patterns):
    sys.stdin = io.StringIO()  # An Auto class would wait for leave to run remote code.
    for table, class_names in TASKS.items():
        getattr(modeling_auto, table).update({name: name for name in class_names})
    suite = import_suite(Path(path))
    cases = [
        make_case(suite, "text", False, [class_names[0] for class_names in TASKS.values()]),
        make_case(suite, "whole", True, ["KimiK3MultimodalModel", "KimiK3ForConditionalGeneration"]),
    ]
    loader = unittest.TestLoader()
    loader.testNamePatterns = [f"*{pattern}*" for pattern in patterns] or None
    tests = [test for case in cases for test in loader.loadTestsFromTestCase(case)]
    torch.manual_seed(0)
    result = unittest.TextTestRunner().run(unittest.TestSuite(tests))
    failed = {}
    for test, trace in result.failures + result.errors:  # Each subtest has a trace of its own.
        failed.setdefault(name_of(test), []).append(trace)
    skipped = {name_of(test) for test, _ in result.skipped}
    passed = sorted(set(map(name_of, tests)) - failed.keys() - skipped)
    print("\n" + json.dumps({"passed": passed, "failed": failed}))


if __name__ == "__main__":
    main(*sys.argv[1:])
