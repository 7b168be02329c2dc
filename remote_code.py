"""What makes a folder a remote-code checkpoint: our files, and the `auto_map` that names them."""

import json
import shutil
from pathlib import Path
from typing import Any

from transformers.dynamic_module_utils import get_relative_import_files

from .configuration_kimi_k3 import KimiK3Config

HERE = Path(__file__).parent
PROCESSOR_FILE = "preprocessor_config.json"
PROCESSOR = {"AutoProcessor": "processing_kimi_k3.KimiK3Processor"}
FOR_IMAGES = PROCESSOR | {"AutoModelForImageTextToText": "modeling_kimi_k3.KimiK3ForConditionalGeneration"}


def auto_map(model_type: str) -> dict[str, str]:
    whole = "KimiK3ForConditionalGeneration"
    config, base, causal = (
        ("KimiK3Config", whole, whole)
        if model_type == KimiK3Config.model_type
        else ("KimiK3TextConfig", "KimiK3Model", "KimiK3ForCausalLM")
    )
    return {
        "AutoConfig": f"configuration_kimi_k3.{config}",
        "AutoModel": f"modeling_kimi_k3.{base}",
        "AutoModelForCausalLM": f"modeling_kimi_k3.{causal}",
    } | (FOR_IMAGES if causal == whole else {})


def write_processor(folder: Path, settings: dict[str, Any]) -> None:
    """The release's own entries name files that ours replace."""
    classes = {"processor_class": "KimiK3Processor", "auto_map": PROCESSOR}
    (folder / PROCESSOR_FILE).unlink(missing_ok=True)  # it may be a link into another checkpoint
    (folder / PROCESSOR_FILE).write_text(json.dumps(settings | classes, indent=2) + "\n")
    write_code(folder, "processing_kimi_k3.py")


def write_code(folder: Path, entry_point: str = "modeling_kimi_k3.py") -> None:
    """Copy a module and all that it imports, keeping `kernels/` a folder, which transformers would flatten."""
    for source in map(Path, {HERE / entry_point, *get_relative_import_files(HERE / entry_point)}):
        target = folder / source.relative_to(HERE)
        target.parent.mkdir(exist_ok=True)
        if target.resolve() != source.resolve():
            target.unlink(missing_ok=True)
            shutil.copyfile(source, target)
