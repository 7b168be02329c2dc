"""The memory that this process can still take, on the machine and within its container."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

import psutil

PROCESS = Path("/proc/self")
# For each version of cgroups: the files of its limits and its use, and the prefix of its statistics.
GROUP_FILES = {
    "cgroup2": (("memory.max", "memory.high"), "memory.current", ""),
    "cgroup": (("memory.limit_in_bytes",), "memory.usage_in_bytes", "total_"),
}


def free_memory() -> int:
    return max(0, min([psutil.virtual_memory().available, *room_in_groups()]))


def room_in_groups() -> Iterator[int]:
    for kind, folder in memory_groups():
        limit_files, use_file, prefix = GROUP_FILES[kind]
        with contextlib.suppress(OSError):  # a group without the memory controller
            limits = [(folder / name).read_text().strip() for name in limit_files]
            counts = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
            page_cache = sum(int(counts.get(f"{prefix}{name}_file", 0)) for name in ("active", "inactive"))
            used = int((folder / use_file).read_text()) - page_cache
            yield from (int(limit) - used for limit in limits if limit != "max")


def memory_groups() -> Iterator[tuple[str, Path]]:
    """This process's groups and all those above them, as far as they are mounted."""
    if not (PROCESS / "cgroup").exists():
        return
    memberships = (line.split(":", 2) for line in (PROCESS / "cgroup").read_text().splitlines())
    own = {name: Path(path) for _, names, path in memberships for name in names.split(",")}
    mounts = re.findall(
        r"^\S+ \S+ \S+ (\S+) (\S+) .* - (cgroup2?) \S+ (\S+)$", (PROCESS / "mountinfo").read_text(), re.M
    )
    for root, mount, kind, options in mounts:
        group = own.get("") if kind == "cgroup2" else own.get("memory") if "memory" in options.split(",") else None
        if group is not None:
            inner = group.relative_to(root) if group.is_relative_to(root) else Path()
            yield from ((kind, Path(mount, folder)) for folder in (inner, *inner.parents))
