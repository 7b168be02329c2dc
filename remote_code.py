"""The publisher, which writes the copy of this code that transformers loads from a checkpoint's folder.

transformers finds a model's files with a regular expression that cannot follow an import into a folder. So the
published copy differs from the source in three ways:

- Each relative import gets a space after its dots. Python ignores the space, and the expression misses the line.
- Each entry point ends with a string that lists every file it needs, in a spelling that the expression does follow.
- Each file ends with a checksum, by which a later update knows that we wrote it and that nobody has edited it.

No `__init__.py` is published, and folders go one level deep, because `push_to_hub` uploads no deeper.
"""

import ast
import contextlib
import functools
import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from .configuration_kimi_k3 import KimiK3Config

CODE_ROOT = Path(__file__).parent
MODELING = "modeling_kimi_k3.py"
PROCESSING = "processing_kimi_k3.py"
TOKENIZATION = "tokenization_kimi.py"
ENTRY_POINTS = ("configuration_kimi_k3.py", MODELING, PROCESSING, TOKENIZATION)

FOOTER = "\n# The lines from here on were added when kimi-k3 published this file.\n"
CHECKSUM_PREFIX = "# Checksum: "
RELATIVE_IMPORT = re.compile(r"^( *from \.+)(?=\w)", re.MULTILINE)

PROCESSOR_FILE = "preprocessor_config.json"
PROCESSOR_MAP = {"AutoProcessor": "processing_kimi_k3.KimiK3Processor"}
TOKENIZER_MAP = {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]}


def publish(folder: Path, entry_point: str = MODELING) -> None:
    """Write an entry point, and every file that it needs, into a checkpoint's folder."""
    check_destination(folder, entry_point)
    for name in needed_files(entry_point):
        target = folder / name
        target.parent.mkdir(parents=True, exist_ok=True)
        target.unlink(missing_ok=True)  # It may be a link into another checkpoint.
        target.write_bytes(published_text(name).encode())


def check_destination(folder: Path, entry_point: str = MODELING) -> None:
    """Raise if publishing would replace a file of the user's own, such as `training/loss.py`."""
    for name in needed_files(entry_point):
        target = folder / name
        if target.parent.is_file():
            raise FileExistsError(f"{target.parent} is a file, and Kimi-K3's code needs a folder there")
        # These may be Moonshot's entry points, or files from version 0.1.0, which had no footer.
        if target.parent in (folder, folder / "kernels"):
            continue
        if target.exists() and FOOTER.encode() not in target.read_bytes():
            raise FileExistsError(f"{target} is not Kimi-K3's, and its code would replace it. Choose another folder")


def source_text(name: str) -> str:
    """Read one of our files. If this code is itself a published copy, the footer is left out."""
    return (CODE_ROOT / name).read_text(encoding="utf-8").partition(FOOTER)[0]


@functools.cache
def imported_files(name: str) -> list[str]:
    """List the files that one file imports, at its top or inside a function."""
    paths = []
    for node in ast.walk(ast.parse(source_text(name))):
        if isinstance(node, ast.ImportFrom) and node.level:
            imported = Path(name).parents[node.level - 1].joinpath(*(node.module or "").split("."))
            if node.module and (CODE_ROOT / imported).with_suffix(".py").is_file():
                paths.append(imported)
            else:  # It imports files from a folder.
                paths += [imported / alias.name for alias in node.names]
    return [f"{path.as_posix()}.py" for path in paths]


def needed_files(entry_point: str) -> list[str]:
    """List an entry point and all that it imports, as paths from the root of the code."""
    # A model saves the processor's code with its own, so a published model must bring that along.
    pending = [MODELING, PROCESSING] if entry_point == MODELING else [entry_point]
    found = set()
    while pending:
        name = pending.pop()
        if name not in found:
            found.add(name)
            pending += imported_files(name)
    return sorted(found)


def published_text(name: str) -> str:
    """Return what the published copy of one file holds."""
    text = RELATIVE_IMPORT.sub(r"\1 ", source_text(name)) + FOOTER
    if name in ENTRY_POINTS:
        others = [other.removesuffix(".py") for other in needed_files(name) if other != name]
        lines = "".join(f"from .{other} import *\n" for other in others)
        text += f'"""transformers fetches the files that these lines name.\n\n{lines}"""\n'
    return f"{text}{CHECKSUM_PREFIX}{checksum(name, text.encode())}\n"


def checksum(name: str, contents: bytes) -> str:
    """Hash a file with its path, so that a user's copy under another name does not pass for ours."""
    return hashlib.sha256(name.encode() + b"\0" + contents).hexdigest()[:16]


def is_as_published(name: str, contents: bytes) -> bool:
    """Tell whether the publisher wrote exactly these contents under this path."""
    text, _, stated = contents.rpartition(CHECKSUM_PREFIX.encode())
    return stated == f"{checksum(name, text)}\n".encode()


@contextlib.contextmanager
def without_transformers_copy(owner: object) -> Iterator[None]:
    """Keep transformers from saving the code of a model or a tokenizer, since it would flatten the folders."""
    overrides = {"_auto_class": None, "is_remote_code": lambda: False}
    vars(owner).update(overrides)
    try:
        yield
    finally:
        for name in overrides:
            del vars(owner)[name]


def auto_map(model_type: str) -> dict[str, str]:
    """Return the entries of config.json that name our classes, for a whole model or for a text-only one."""
    if model_type != KimiK3Config.model_type:
        return {
            "AutoConfig": "configuration_kimi_k3.KimiK3TextConfig",
            "AutoModel": "modeling_kimi_k3.KimiK3Model",
            "AutoModelForCausalLM": "modeling_kimi_k3.KimiK3ForCausalLM",
        }
    whole_model = "modeling_kimi_k3.KimiK3ForConditionalGeneration"
    return {
        "AutoConfig": "configuration_kimi_k3.KimiK3Config",
        "AutoModel": whole_model,
        "AutoModelForCausalLM": whole_model,
        **PROCESSOR_MAP,
        "AutoModelForImageTextToText": whole_model,
    }


def write_processor(folder: Path, settings: Mapping[str, Any]) -> None:
    """Write the processor's code and settings. The release's own entries name files that ours replace."""
    publish(folder, PROCESSING)
    classes = {"processor_class": "KimiK3Processor", "auto_map": PROCESSOR_MAP}
    path = folder / PROCESSOR_FILE
    path.unlink(missing_ok=True)  # It may be a link into another checkpoint.
    path.write_text(json.dumps({**settings, **classes}, indent=2) + "\n")
