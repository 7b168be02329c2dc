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
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from .files.staging import staged

CODE_ROOT = Path(__file__).parent
MODELING = "modeling_kimi_k3.py"
PROCESSING = "processing_kimi_k3.py"
TOKENIZATION = "tokenization_kimi.py"
ENTRY_POINTS = ("configuration_kimi_k3.py", MODELING, PROCESSING, TOKENIZATION)

FOOTER = "\n# The lines up to the checksum were added when kimi-k3 published this file.\n"
CHECKSUM_PREFIX = "# Checksum: "
RELATIVE_IMPORT = re.compile(r"^( *from \.+)(?=\w)", re.MULTILINE)

PROCESSOR_FILE = "preprocessor_config.json"
# A copy of a checkpoint's image settings has a checksum under this key, which tells it from settings that a user chose.
COPY_CHECKSUM_KEY = "copy_checksum"
PROCESSOR_MAP = {"AutoProcessor": "processing_kimi_k3.KimiK3Processor"}
TOKENIZER_MAP = {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]}

# Version 0.1.0 put no checksum in the files that it wrote, so theirs are kept here.
UNSTAMPED_CHECKSUMS = """
    024c66975f48b46b 0465a6860185428d 0487f45fc9603bf5 091bc150bdb9ef32 0c05f404991154a9 0c7ea6e9fd2c2c86
    0d5a8833fc332c0a 1413ec8a9c87b28c 1619377b6a3a50a6 16e0b5e90d360155 19fb6b34b375391a 1f2b12d2c2955aa4
    211ed80d4f22ce2f 2c787fb6f807a303 32812fa9e39a2115 3511aa666707ad08 35fc120cf6909525 384d9ae34c3367e9
    399a4d3227418588 39ff6a09b32fecf1 3dc26ea7c6ae1c5f 3f5dfe6c2290485a 4331e343db73ef5f 44effebbf4734717
    494a8de5e0afdb4c 4a0dca473319a9b6 5057fe5b2e946309 539c0ce09005f634 553ce5155f31b71a 565f5365a665210b
    57a8b53e26e71401 584cc84b6a0e0642 593b0b7b5f988ea1 5975bd4e9b7b2518 5987e824b5b03e4f 5ab6b33c2a57b6f8
    5d95c0e1add6c159 65d507ddce30a29a 6b67f117351e9415 7623794bcaf59eab 7b3f96e04d8089b5 7c77d90ec2b88bcd
    82c5034378f5a307 832cedc92c2b445d 8673b7ad8516b88b 899b52d5f7701e70 8bf39cc6c5f29541 8d101e7e2fce0f34
    8ecbfeba2612d244 8f464b6605e7d1b5 8ffd2e086320d58d 9125766cb5fa77f6 91abe530a1f96b23 95a0da87be75af86
    964ac345f67b76e6 9659d8f555299310 97a45ad3d271ba58 97e6bc395aa45b5b 9bfa4e01f4b6a028 9cc5ad687f94b944
    9d27405d4708df8e 9e965dc0580ae849 9eaee6b147a4a4c0 a3022dfbbeb2a5a1 a6a24e6d7e7b58bd a96d3e5508a37d33
    b0762acad3ee8924 b0af8371c6f71ad1 b110fae04fcd4136 b13c678965622f77 b1a268aa468f0078 b70d3253c5d58436
    b8eb2fd68aba0722 bf545e671b2acc7b c588ae1e10875d81 cc7c62bd55e083b7 cd732062f0443569 ce709b1ffd3fd2d0
    d6534bc85efbb5c0 d68cc2f0b4a411d9 d726c42ab4260dbb dc19e17eed63c00a e2cd3de9e87da202 e3a691ce609b12d7
    e4d07ca51dc8e617 e6cb0dc5257a6412 e6de27eb3dfc7f9c e6f0fc64405392a6 ed4e74da5e70da7e f0116b43347f0a21
    f260a35a1ca5efe0 f47e8b42c06ac682 f77b1f74051ab79d
"""


def publish(folder: Path, entry_point: str = MODELING) -> None:
    """Write an entry point, and every file that it needs, into a scratch folder that `staged` gave."""
    for name in needed_files(entry_point):
        target = folder / name
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(published_text(name).encode())


def publish_beside_model(folder: Path, entry_point: str) -> None:
    """Publish the tokenizer or the processor, unless a published model has brought their code along.

    That model may be of another version, and would break if some of its files were replaced.
    """
    if not has_published_model(folder):
        publish(folder, entry_point)


def has_published_model(folder: Path) -> bool:
    modeling = folder / MODELING
    return modeling.is_file() and FOOTER.encode() in modeling.read_bytes()


@contextlib.contextmanager
def staged_beside_model(
    folder: Path, entry_point: str, obsolete: Callable[[], Iterable[str]] = tuple
) -> Iterator[Path]:
    """Stage the files of a tokenizer or a processor. Its code is left out if the folder has a published model's."""

    def check() -> None:
        if not has_published_model(folder):
            check_destination(folder, entry_point)

    with staged(folder, obsolete, check) as scratch:
        yield scratch
        if has_published_model(folder):
            for name in needed_files(entry_point):
                (scratch / name).unlink(missing_ok=True)


@contextlib.contextmanager
def upload_folder_for(folder: Path) -> Iterator[Path]:
    """Give a folder in which to save again with `push_to_hub=True`, since transformers then writes files in place.

    It has the name of `folder`, which is the default for the repository. It also has the entry point of a model that
    is there, so that `publish_beside_model` decides alike. transformers uploads only the files that it adds.
    """
    with tempfile.TemporaryDirectory() as parent:
        stand_in = Path(parent, folder.absolute().name)
        stand_in.mkdir()
        if has_published_model(folder):
            shutil.copyfile(folder / MODELING, stand_in / MODELING)
        yield stand_in


def check_destination(folder: Path, entry_point: str = MODELING) -> None:
    """Raise if publishing would replace a file of the user's own, such as `training/loss.py`, or write elsewhere."""
    for name in needed_files(entry_point):
        target = folder / name
        subfolder = target.parent
        if subfolder != folder and (subfolder.is_symlink() or subfolder.is_file()):
            raise FileExistsError(f"{subfolder} is a file or a link, and Kimi-K3's code needs a folder of that name")
        if name in ENTRY_POINTS or not target.exists():  # Ours replace Moonshot's entry points, too.
            continue
        contents = target.read_bytes()
        if contents and FOOTER.encode() not in contents and not is_as_published(name, contents):
            raise FileExistsError(
                f"Kimi-K3's code would replace {target}, which is not a file of its own. "
                "Move that file, or choose another folder"
            )


def source_text(name: str) -> str:
    """Read one of our files. If this code is itself a published copy, the footer is left out."""
    text = (CODE_ROOT / name).read_text(encoding="utf-8")
    source, _, footer = text.partition(FOOTER)
    _, _, checksum_line = footer.partition(CHECKSUM_PREFIX)
    _, _, appended_by_user = checksum_line.partition("\n")
    return source + appended_by_user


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
    """Tell whether we wrote exactly these contents under this path."""
    text, _, stated = contents.rpartition(CHECKSUM_PREFIX.encode())
    return stated == f"{checksum(name, text)}\n".encode() or checksum(name, contents) in UNSTAMPED_CHECKSUMS.split()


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


def auto_map(is_whole: bool) -> dict[str, str]:
    """Return the entries of config.json that name our classes, for a whole model or for a text-only one."""
    if not is_whole:
        return {
            "AutoConfig": "configuration_kimi_k3.KimiK3TextConfig",
            "AutoModel": "modeling_kimi_k3.KimiK3Model",
            "AutoModelForCausalLM": "modeling_kimi_k3.KimiK3ForCausalLM",
            "AutoModelForSequenceClassification": "modeling_kimi_k3.KimiK3TextForSequenceClassification",
            "AutoModelForTokenClassification": "modeling_kimi_k3.KimiK3TextForTokenClassification",
        }
    whole_model = "modeling_kimi_k3.KimiK3ForConditionalGeneration"
    return {
        "AutoConfig": "configuration_kimi_k3.KimiK3Config",
        "AutoModel": "modeling_kimi_k3.KimiK3MultimodalModel",
        "AutoModelForCausalLM": whole_model,
        **PROCESSOR_MAP,
        "AutoModelForImageTextToText": whole_model,
        "AutoModelForSequenceClassification": "modeling_kimi_k3.KimiK3ForSequenceClassification",
        "AutoModelForTokenClassification": "modeling_kimi_k3.KimiK3ForTokenClassification",
    }


def write_processor(folder: Path, settings: Mapping[str, Any], is_copy: bool) -> None:
    """Write the processor's code and settings into a scratch folder.

    The classes are named anew, because the release's own entries name files that ours replace. `is_copy` says that
    the settings only came along with a model, so that the next model in the folder may replace them.
    """
    publish_beside_model(folder, PROCESSING)
    classes = {"processor_class": "KimiK3Processor", "auto_map": PROCESSOR_MAP}
    config = {**settings, **classes}
    if is_copy:
        config[COPY_CHECKSUM_KEY] = settings_checksum(config)
    (folder / PROCESSOR_FILE).write_text(json.dumps(config, indent=2) + "\n")


def settings_checksum(config: Mapping[str, Any]) -> str:
    settings = {key: value for key, value in config.items() if key != COPY_CHECKSUM_KEY}
    return checksum(PROCESSOR_FILE, json.dumps(settings, sort_keys=True).encode())


def has_chosen_image_settings(folder: Path) -> bool:
    """Tell whether a folder has image settings other than an unedited copy that came along with a model."""
    path = folder / PROCESSOR_FILE
    if not path.exists():
        return False
    try:
        config = json.loads(path.read_bytes())
    except ValueError:  # Only an edit leaves a file like this.
        return True
    return not isinstance(config, dict) or config.get(COPY_CHECKSUM_KEY) != settings_checksum(config)
