"""The disk space that is left for the user's job. A full disk kills a job that nsys records."""

import math
import os
from pathlib import Path

RESERVE_BYTES = 10**9


class Space:
    """Leaves 1 GB free in a folder, or half of the most that was free if that is less."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.reserve = 0.0
        self.free()

    def free(self) -> float:
        free = _free_bytes(self.folder)
        self.reserve = max(self.reserve, min(RESERVE_BYTES, free / 2))
        return free

    def left(self) -> float:
        """The bytes that may still be used. It is negative once the reserve is touched."""
        return self.free() - self.reserve


def bytes_under(path: Path | str) -> int:
    """Files come and go while this counts."""
    try:
        if not os.path.isdir(path):
            return os.lstat(path).st_size
        with os.scandir(path) as entries:
            return sum(bytes_under(entry.path) for entry in entries if not entry.is_symlink())
    except OSError:
        return 0


def _free_bytes(path: Path) -> float:
    try:
        disk = os.statvfs(path)
    except OSError:  # it has been deleted
        return _free_bytes(path.parent) if path != path.parent else 0
    return disk.f_bavail * disk.f_frsize if disk.f_blocks else math.inf  # some mounts do not say
