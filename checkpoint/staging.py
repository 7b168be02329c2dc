"""Replacing the files of a checkpoint's folder: new ones are staged first, and unused code of ours is removed."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from ..remote_code import MODELING, check_destination, checksum, is_as_published, needed_files, publish

SCRATCH_PREFIX = ".writing-"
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


@contextlib.contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """Give a scratch folder, whose files are renamed into `folder` once all are written.

    A rename leaves a mapped file's bytes alone, and replaces a link rather than what it points to. A failure
    before then changes nothing.
    """
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=SCRATCH_PREFIX, dir=folder) as scratch:
        yield Path(scratch)
        for path in sorted(path for path in Path(scratch).rglob("*") if not path.is_dir()):
            target = folder / path.relative_to(scratch)
            target.parent.mkdir(exist_ok=True)
            os.replace(path, target)


@contextlib.contextmanager
def staged_with_code(folder: Path) -> Iterator[Path]:
    """Stage files as `staged` does, and bring the folder's code up to date with them."""
    check_destination(folder)
    with staged(folder) as scratch:
        publish(scratch)
        yield scratch
    remove_unused_code(folder)


def update_code(folder: Path) -> None:
    """Bring the folder's code up to date, and change nothing else."""
    with staged_with_code(folder):
        pass


def remove_unused_code(folder: Path) -> None:
    """Delete the code files that we wrote here and no longer use. One that the user has edited stays."""
    in_use = needed_files(MODELING)
    for path in [*folder.glob("*.py"), *folder.glob("*/*.py")]:
        name = path.relative_to(folder).as_posix()
        # A linked folder belongs to another checkpoint.
        is_borrowed = path.parent != folder and path.parent.is_symlink()
        if name in in_use or is_borrowed or not path.is_file():
            continue
        contents = path.read_bytes()
        if is_as_published(name, contents) or checksum(name, contents) in UNSTAMPED_CHECKSUMS.split():
            path.unlink()
            if not any(path.parent.iterdir()):
                path.parent.rmdir()
