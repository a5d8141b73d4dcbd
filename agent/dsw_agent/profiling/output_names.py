"""From `--out` and the profiler's `-o` to the run's folder and the names of a plain run."""

import itertools
import os
import re
import socket
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from dsw_agent.errors import UsageError
from dsw_agent.profiling.manifest import FOLDER_SUFFIX, REPORT_SUFFIX
from dsw_agent.profiling.run_folder import Names

_PATTERN = re.compile(r"%q\{([^}]*)\}|%[hpni%]")
_DEFAULT_OUTPUT = {"nsys": "report%n", "ncu": "profile%i"}
_FORCE_FLAG = {"nsys": "-f true", "ncu": "-f"}


class Output(NamedTuple):
    """Where the user's line asks to write."""

    profiler: str
    out: str | None  # our own --out
    pattern: str | None  # the profiler's -o
    force: bool

    def names(self, environment: Mapping[str, str]) -> Names:
        """The folder is `--out` as it stands, else `-o` with `.run` for its suffix."""
        if self.out == "":
            raise UsageError("--out is empty: give the name of a new folder.")
        plain = self._plain(environment)
        folder = Path(os.path.abspath(self.out) if self.out else f"{plain}{FOLDER_SUFFIX}")
        # Without -o, plain ncu writes nothing, and nsys's own choice is of no use beside --out.
        copied = self.pattern or (self.profiler == "nsys" and not self.out)
        return Names(folder, plain if copied else None, self.force, _FORCE_FLAG[self.profiler])

    def unset_variables(self, environment: Mapping[str, str]) -> list[str]:
        named = (match[1] for match in _PATTERN.finditer(self.pattern or ""))
        return [name for name in named if name is not None and name not in environment]

    def _plain(self, environment: Mapping[str, str]) -> Path:
        pattern = REPORT_SUFFIX.sub("", self.pattern or _DEFAULT_OUTPUT[self.profiler])
        numbered = expand(pattern, environment, 0) != expand(pattern, environment, 1)
        for number in itertools.count(1):
            path = os.path.abspath(expand(pattern, environment, number))
            endings = ("", FOLDER_SUFFIX, f".{self.profiler}-rep")
            if not (numbered and any(os.path.lexists(path + ending) for ending in endings)):
                break
        return Path(path)


def expand(pattern: str, environment: Mapping[str, str], number: int = 1) -> str:
    """Fill in the patterns of `-o`. As under plain nsys, that of an unset variable stays."""
    known = {
        "%h": socket.gethostname(),
        "%p": str(os.getpid()),  # the job has no pid yet
        "%n": str(number),  # nsys
        "%i": str(number),  # ncu
        "%%": "%",
    }
    return _PATTERN.sub(lambda m: known.get(m[0]) or environment.get(m[1], m[0]), pattern)
