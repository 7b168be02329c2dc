"""The memory that this process can still take, on the machine and within its container's control groups (cgroups)."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

PROCESS = Path("/proc/self")
# This matches the lines of `mountinfo` that mount a hierarchy of cgroups. `root` is the group that appears there.
CGROUP_MOUNT = re.compile(
    r"^\S+ \S+ \S+ (?P<root>\S+) (?P<mount_point>\S+) .* - (?P<file_system>cgroup2?) \S+ (?P<options>\S+)$",
    re.MULTILINE,
)


class CgroupVersion(NamedTuple):
    """The names that one version of cgroups uses."""

    controller: str  # `/proc/self/cgroup` lists the process's group for memory under this name.
    limit_files: tuple[str, ...]
    usage_file: str
    page_cache_keys: tuple[str, ...]  # These are lines of `memory.stat`.


CGROUP_V1 = CgroupVersion(
    controller="memory",
    limit_files=("memory.limit_in_bytes",),
    usage_file="memory.usage_in_bytes",
    page_cache_keys=("total_active_file", "total_inactive_file"),
)
CGROUP_V2 = CgroupVersion(
    controller="",
    limit_files=("memory.max", "memory.high"),
    usage_file="memory.current",
    page_cache_keys=("active_file", "inactive_file"),
)


def free_memory() -> int:
    """Return the bytes that the machine has available, or fewer if one of the process's cgroups leaves fewer."""
    rooms = [psutil.virtual_memory().available]
    for version, folder in memory_cgroups():
        try:
            rooms += room_under_limits(version, folder)
        except OSError:  # A group without the memory controller lacks the files.
            continue
    return max(0, min(rooms))


def room_under_limits(version: CgroupVersion, folder: Path) -> list[int]:
    """Return the bytes left under each limit that a cgroup sets. Its page cache counts as free, as it gives way."""
    limits = [(folder / name).read_text().strip() for name in version.limit_files]
    statistics = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
    page_cache = sum(int(statistics.get(key, 0)) for key in version.page_cache_keys)
    used = int((folder / version.usage_file).read_text()) - page_cache
    return [int(limit) - used for limit in limits if limit != "max"]


def memory_cgroups() -> Iterator[tuple[CgroupVersion, Path]]:
    """Give the folders of this process's cgroups and of all those above them, as far as they are mounted."""
    if not (PROCESS / "cgroup").exists():
        return
    groups = own_cgroups()
    for mount in CGROUP_MOUNT.finditer((PROCESS / "mountinfo").read_text()):
        if mount["file_system"] == "cgroup2":
            version = CGROUP_V2
        elif "memory" in mount["options"].split(","):
            version = CGROUP_V1
        else:
            continue
        group = groups.get(version.controller)
        if group is None:
            continue
        # If the process's group is not below the mounted one, the mounted one is all that can be read.
        relative = group.relative_to(mount["root"]) if group.is_relative_to(mount["root"]) else Path()
        for folder in (relative, *relative.parents):
            yield version, Path(mount["mount_point"], folder)


def own_cgroups() -> dict[str, Path]:
    """Return the group that this process is in, for each controller."""
    groups = {}
    for line in (PROCESS / "cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        for controller in controllers.split(","):
            groups[controller] = Path(path)
    return groups
