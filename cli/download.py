"""The shards that a checkpoint still lacks, and checking the checkpoint before they are fetched.

The released shards take 1.5 TB, but loading checks only their headers and sizes. So each missing shard gets a
*stand-in*: a sparse file with its header and size, and zeros for its weights. The ordinary loader then refuses or
accepts the stand-ins exactly as it would the shards.
"""

import contextlib
import functools
import os
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from multiprocessing.pool import ThreadPool
from pathlib import Path

from tqdm import tqdm
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from ..offload.budget import format_bytes
from ..weights.headers import read_index
from .hashes import blob_hash
from .hub import HubFile, Snapshot

PARALLEL_REQUESTS = 8


@dataclass
class Download:
    """A checkpoint's shards, and those of them that are still to be fetched. A local folder has none to fetch."""

    folder: Path
    shards: list[Path]
    snapshot: Snapshot | None = None
    missing: dict[Path, HubFile] = field(default_factory=dict)

    @classmethod
    def from_hub(cls, snapshot: Snapshot) -> "Download":
        """Find the shards that loading this commit would read. If the cache has them all, the Hub is not asked."""
        folder = snapshot.folder
        if has_all_shards(folder):
            return cls(folder, shard_paths(folder), snapshot)
        try:
            files = snapshot.list_files()
        except OSError as error:
            raise OSError(f"The cache lacks shards of {snapshot.repo_id}. {error}{cached_advice(snapshot)}") from error

        shards = [folder / SAFE_WEIGHTS_NAME] if SAFE_WEIGHTS_NAME in files else shard_paths(folder)
        for path in shards:
            if path.name not in files:
                raise FileNotFoundError(f"The index of {snapshot.repo_id} lists {path.name}, which is missing there")
        with ThreadPool(PARALLEL_REQUESTS) as pool:
            pool.map(snapshot.link_if_cached, [path.name for path in shards if not path.exists()])
        return cls(folder, shards, snapshot, {path: files[path.name] for path in shards if not path.exists()})

    def size_of(self, shard: Path) -> int:
        return self.missing[shard].size if shard in self.missing else shard.stat().st_size

    def hash_of(self, path: Path) -> str | None:
        """Return the Hub's hash for a file that is in the Hub's cache, or will be. Other files give None."""
        known_hash = self.missing[path].hash if path in self.missing else blob_hash(path)
        # A cache on a disk without links keeps no hashes.
        if known_hash is None and path.name in self.listing:
            return self.listing[path.name].hash
        return known_hash

    @functools.cached_property
    def listing(self) -> dict[str, HubFile]:
        """The commit's files by their names. There are none for a local folder, or if the Hub cannot be reached."""
        with contextlib.suppress(OSError):
            if self.snapshot is not None:
                return self.snapshot.list_files()
        return {}

    def location_of(self, name: str) -> Path:
        """Return where one of the checkpoint's files lies, or where it will lie once it has been fetched."""
        path = self.folder / name
        if self.snapshot is not None and path in self.missing:
            path = self.snapshot.blobs / self.missing[path].hash
        return path.resolve()

    def only(self, shards: Iterable[Path]) -> "Download":
        """Return the part of this download that has these shards."""
        paths = list(shards)
        return replace(self, shards=paths, missing={path: self.missing[path] for path in paths if path in self.missing})

    @contextlib.contextmanager
    def with_stand_ins(self) -> Iterator[Path]:
        """Give a folder that loads like the whole checkpoint. If no shard is missing, that is the checkpoint's own."""
        snapshot = self.snapshot
        if snapshot is None or not self.missing:
            yield self.folder
            return
        with tempfile.TemporaryDirectory(prefix="kimi-k3-headers-") as scratch:
            for path in self.folder.iterdir():
                if path not in self.missing:
                    Path(scratch, path.name).symlink_to(path)
            write_stand_ins(snapshot, self.missing, Path(scratch))
            try:
                yield Path(scratch)
            except (OSError, ValueError) as error:
                # The user knows the files by the repository's name.
                raise ValueError(str(error).replace(scratch, snapshot.repo_id)) from error

    def check_free_space(self, outputs: Mapping[Path, int]) -> None:
        """Raise unless there is room for the missing shards, and for these bytes of output in these folders."""
        if self.snapshot is None or not self.missing:
            check_free_space(outputs)
            return
        try:
            check_free_space({self.snapshot.blobs: sum(file.size for file in self.missing.values()), **outputs})
        except OSError as error:
            raise OSError(f"{error}. HF_HUB_CACHE says where downloads go{cached_advice(self.snapshot)}") from error

    def fetch(self) -> None:
        """Fetch the missing shards, if there is room for them all."""
        if self.snapshot is not None and self.missing:
            self.check_free_space({})
            self.snapshot.fetch([path.name for path in self.missing])
            self.missing = {}


def shard_paths(folder: Path) -> list[Path]:
    """List the shards that `from_pretrained` reads: the single file if there is one, or else those of the index."""
    single_file = folder / SAFE_WEIGHTS_NAME
    if single_file.exists():
        return [single_file]
    index = folder / SAFE_WEIGHTS_INDEX_NAME
    if not index.exists():
        raise FileNotFoundError(f"{folder} has neither {single_file.name} nor {index.name}")
    names = sorted(read_index(index))
    for name in names:
        if Path(name).name != name:
            raise ValueError(f"{index} lists {name}, and every shard must lie beside the index")
    return [folder / name for name in names]


def has_all_shards(folder: Path) -> bool:
    try:
        return all(path.exists() for path in shard_paths(folder))
    except (FileNotFoundError, ValueError):
        return False


def cached_advice(snapshot: Snapshot) -> str:
    """Return a sentence to end an error with if the cache has all shards of another commit, or else no text."""
    folders = [folder for folder in snapshot.folder.parent.iterdir() if has_all_shards(folder)]
    if not folders:
        return ""
    latest = max(folders, key=os.path.getmtime)
    return f". The cache has all shards of another commit, which --revision {latest.name} would use"


def write_stand_ins(snapshot: Snapshot, shards: Mapping[Path, HubFile], folder: Path) -> None:
    def write(shard: Path) -> None:
        size = shards[shard].size
        header = snapshot.fetch_header(shard.name, size)
        with (folder / shard.name).open("wb") as file:
            file.write(header)
            file.truncate(size)

    with ThreadPool(PARALLEL_REQUESTS) as pool:
        for _ in tqdm(pool.imap(write, shards), desc="Fetching headers", total=len(shards), unit="shard", delay=1):
            pass


def check_free_space(needs: Mapping[Path, int]) -> None:
    """Raise unless each folder has room for its bytes. Folders on the same disk share that disk's room."""
    disks = {folder: nearest_existing(folder).stat().st_dev for folder in needs}
    needs_by_disk: Counter[int] = Counter()
    for folder, num_bytes in needs.items():
        needs_by_disk[disks[folder]] += num_bytes

    for disk, needed in needs_by_disk.items():
        folders = [folder for folder in needs if disks[folder] == disk]
        free = shutil.disk_usage(nearest_existing(folders[0])).free
        if free < needed:
            parts = " and ".join(f"{folder} needs {format_bytes(needs[folder])} more" for folder in folders)
            raise OSError(f"{parts}, and that disk has {format_bytes(free)} free")


def nearest_existing(path: Path) -> Path:
    """Return the path if it exists, or else the nearest folder above it that does."""
    return next(candidate for candidate in (path, *path.resolve().parents) if candidate.exists())
