"""How much memory this process may use, and how many files it may open.

The limit may be the machine's, a container's, or what ``ulimit`` allows.
"""

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import psutil

from unity_rl.errors import InputError

if sys.platform != "win32":  # which has no such limit on sockets
    import resource

_OWN_CGROUPS, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# By controller, which version 2 does not name: the limit's file, and the counters in memory.stat
# of what the system cannot take back. Cached files are left out.
_CGROUP_FILES = {
    "": ("memory.max", ("anon", "shmem")),
    "memory": ("memory.limit_in_bytes", ("total_rss", "total_shmem")),
}
_USABLE_SHARE = 0.9  # the rest is for libraries, for saving and exporting, and for the system
_FILES_PER_PLAYER = 5  # two listening sockets, its connection, its output and its log
_SPARE_FILES = 32  # for libraries, saving, and starting a process


class MemoryLimit(NamedTuple):
    owner: str  # as a message names it
    total: int
    used: int

    @property
    def free(self) -> int:
        return max(int(_USABLE_SHARE * self.total) - self.used, 0)

    def __str__(self) -> str:
        return f"{self.owner} {size_text(self.total)}, with {size_text(self.free)} to spare"


def tightest_limit() -> MemoryLimit:
    own = psutil.Process().memory_info()
    limits = [MemoryLimit("this machine has", psutil.virtual_memory().total, own.rss)]
    limits += container_limits()
    if sys.platform == "linux":  # macOS enforces neither
        for flag, kind, used in (
            ("v", psutil.RLIMIT_AS, own.vms),
            ("d", psutil.RLIMIT_DATA, own.data),
        ):
            if (total := psutil.Process().rlimit(kind)[0]) != psutil.RLIM_INFINITY:
                limits.append(MemoryLimit(f"ulimit -{flag} allows", total, used))
    return min(limits, key=lambda limit: limit.free)


def container_limits() -> Iterator[MemoryLimit]:
    """Those of this process's control group on Linux, and of the groups above it."""
    for folder, controller in _cgroup_folders():
        name, counters = _CGROUP_FILES[controller]
        with contextlib.suppress(OSError, ValueError):  # it is not mounted, or its limit is "max"
            total = int((folder / name).read_text())
            counts = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
            used = sum(int(counts.get(each, 0)) for each in counters)
            yield MemoryLimit("this container or job may use", total, used)


def allow_files_for(players: int) -> None:
    """macOS starts a program with room for 256 open files, and lets it ask for more.

    It refuses a request for its hard limit, which reads as unlimited, so this asks for the need.
    """
    if sys.platform != "win32":
        needed = psutil.Process().num_fds() + _SPARE_FILES + _FILES_PER_PLAYER * players
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if soft != resource.RLIM_INFINITY and soft < needed:
            try:
                resource.setrlimit(resource.RLIMIT_NOFILE, (needed, hard))
            except (ValueError, OSError) as error:
                raise InputError(
                    f"With {players} player{'s' * (players > 1)}, the trainer needs {needed} open "
                    "files, which is more than this system allows a program. Lower --num-envs, or "
                    "raise the limit that 'ulimit -Hn' shows."
                ) from error


def size_text(count: float) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:.0f} MB"


def _cgroup_folders() -> Iterator[tuple[Path, str]]:
    """A container may see its own group at the root, and under no other name."""
    with contextlib.suppress(OSError, ValueError):
        for line in _OWN_CGROUPS.read_text().splitlines():
            _, controller, name = line.split(":", 2)
            group = PurePosixPath(name.lstrip("/"))
            for each in (group, *group.parents) if controller in _CGROUP_FILES else ():
                yield _CGROUPS / controller / each, controller
