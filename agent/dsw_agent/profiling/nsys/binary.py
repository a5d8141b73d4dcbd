"""The installed nsys, and all that depends on its version.

Builds with numbers in between exist, so the binary is asked what it can do. Its version number is
used only to refuse one that is too old.
"""

import difflib
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, TypeVar

from dsw_agent.errors import AgentError, UsageError
from dsw_agent.host.nsys.call import PATIENCE_SECONDS, Call, one_line
from dsw_agent.host.nsys.export import export
from dsw_agent.host.nsys.session import Session
from dsw_agent.host.processes import Family, Setting
from dsw_agent.profiling import command, failures

OLDEST_VERSION = (2023, 1)

_HEADING = re.compile(
    r"^\t(?:\(\w+\) )?(?:-(?P<short>\w), )?--(?P<name>[\w-]+)(?:\[(?P<endings>[\w|-]+)\])?",
    re.MULTILINE,
)
# In some versions these never take the next word as their value. The help does not say in which.
_MAY_STAND_ALONE = (
    "after-collection-start",
    "after-report-ready",
    "cuda-trace-all-apis",
    "python-backtrace",
    "start-later",
)
# nsys checks every flag before it looks for the job, so a job that is not there tests a line.
_NO_SUCH_JOB = "/dev/null/dsw-agent-checks-the-flags"
_WRONG_LINE = re.compile(r"^(Illegal --|usage: nsys)", re.MULTILINE)
_CRASHED = re.compile(
    "End of file|proxy is not started|Failed to find session"
    "|Connection (to Agent lost|reset|refused)"
)
_CRASH_TRIES = 10
_LISTED_GPU = re.compile(r"^\s*([0-9]+): .*PCI\[([0-9a-fA-F:.]+)\]", re.MULTILINE)
_EXPORT_ENDINGS = {
    "hdf": ".h5",
    "text": ".txt",
    "arrow": ".arrows",
    "jsonlines": ".jsonl",
    "arrowdir": "_arwdir",
    "parquetdir": "_pqtdir",
}

_Result = TypeVar("_Result")


class Flags(NamedTuple):
    """Long names without dashes, by the command whose help lists them."""

    profile: frozenset[str]
    launch: frozenset[str]
    start: frozenset[str]
    short: Mapping[str, str]


@dataclass(frozen=True)
class Nsys:
    path: str
    environment: Mapping[str, str]
    version: str | None
    flags: Flags
    exports_single_tables: bool
    knows_cuda_visible: bool  # as a value of the GPU metrics flag

    @classmethod
    def find(cls, program: str, environment: Mapping[str, str]) -> "Nsys":
        path = command.locate(program, environment)
        questions = [[name, "--help"] for name in ("profile", "launch", "start", "export")]
        calls = [Call([path, *words], environment) for words in (["--version"], *questions)]
        about, profile, launch, start, exports = (c.result(PATIENCE_SECONDS)[1] for c in calls)
        version = _supported_version(path, about)
        short = {m["short"]: m["name"] for m in _HEADING.finditer(profile) if m["short"]}
        flags = Flags(_names(profile), _names(launch), _names(start), short)
        if "trace" not in flags.profile or "session-new" not in flags.start:
            raise AgentError(f"{path} does not print the help of Nsight Systems: {start[:200]!r}")
        return cls(
            path, environment, version, flags, "--tables" in exports, "cuda-visible" in start
        )

    @property
    def temp_folder(self) -> Path:
        return Path(self.environment.get("TMPDIR") or "/tmp").absolute()

    def run(self, *words: str, patience: float | None = PATIENCE_SECONDS) -> tuple[bool, str]:
        """Whether it succeeded in time, and what it printed."""
        return Call([self.path, *words], self.environment).result(patience)

    def session(self, environment: dict[str, str], name: str | None = None) -> Session:
        name = _new_session_name() if name is None else name
        return Session(name, Setting(self.path, os.curdir, environment, os.getuid(), os.getgid()))

    # Its flags.

    @property
    def gpu_metrics_flag(self) -> str:
        """Up to 2024.3 it has no `s`."""
        plural = "gpu-metrics-devices"
        return plural if plural in self.flags.start else plural.removesuffix("s")

    def resolve(self, spelling: str) -> str:
        """The long name behind `-t`, `--trace` or a unique prefix."""
        name, flags = spelling.lstrip("-"), self.flags
        if not spelling.startswith("--"):
            matches = [flags.short[name]] if name in flags.short else []
        elif name in flags.profile:
            matches = [name]
        else:
            matches = sorted(known for known in flags.profile if known.startswith(name))
            matches = matches or [name] * self._has_unlisted_flag("profile", name)
        if len(matches) == 1:
            return matches[0]
        if matches:
            choices = ", ".join(f"--{match}" for match in matches)
            raise UsageError(f"nsys's flag {spelling} is ambiguous: it could be {choices}.")
        near = difflib.get_close_matches(name, flags.profile, n=1)
        hint = f"Did you mean --{near[0]}?" if near else "See `nsys profile --help`."
        raise UsageError(f"this nsys has no flag {spelling}.\n{hint}")

    def needs_value(self, name: str) -> bool:
        if name in _MAY_STAND_ALONE:  # one that needs a value takes `--help` for it, and fails
            return not self.run("profile", f"--{name}", "--help")[0]
        return name != "help"

    def command_for(self, name: str) -> str | None:
        """Which of `start` and `launch` takes this flag of `profile`."""
        listed = {"start": self.flags.start, "launch": self.flags.launch}
        found = [each for each, names in listed.items() if name in names]
        found = found or [each for each in listed if self._has_unlisted_flag(each, name)]
        return found[0] if found else None

    def rehearse(self, flags: Sequence[str]) -> str:
        """What `nsys profile` prints for these flags, with no job to start."""

        def ask() -> str:
            family = Family()
            ours = f"--session-new={_new_session_name()}", "--force-overwrite=true"
            marked = replace(self, environment={**self.environment, **family.environment})
            output = marked.run("profile", *flags, *ours, _NO_SUCH_JOB)[1]
            family.kill()  # a helper that nsys has lost would stay for ever
            if _CRASHED.search(output):
                raise AgentError(f"nsys crashes each time it is started: {one_line(output)}.")
            return output

        return retry_after_crash(ask)

    def _has_unlisted_flag(self, command_name: str, name: str) -> bool:
        if not re.fullmatch(r"[a-z][a-z0-9-]*", name):
            return False
        return "unrecognised option" not in self.run(command_name, f"--{name}=x", "--help")[1]

    # Its GPUs.

    def finds_no_gpu(self) -> bool:
        """Only this answer tells "no GPU" from "busy" in every version."""
        return "GPUs not found" in self._gpu_list()

    def gpu_numbers(self) -> dict[str, str]:
        """nsys's own number for each GPU, by `pci_address`. New versions list no busy GPU."""
        listed = _LISTED_GPU.findall(self._gpu_list())
        return {pci_address(address): number for number, address in listed}

    def _gpu_list(self) -> str:
        return self.run("profile", f"--{self.gpu_metrics_flag}=help")[1]

    # Its files.

    def export(
        self,
        report: Path,
        kind: str,
        target: Path,
        tables: Iterable[str],
        spare_bytes: Callable[[], float],
    ) -> None:
        """Up to 2023.2 it exports every table, whichever are asked for."""
        tables = tables if self.exports_single_tables else ()
        export(self.path, report, kind, target, tables, spare_bytes=spare_bytes)


def output_flag(stem: Path) -> str:
    return f"--output={str(stem).replace('%', '%%')}"


def start_error(output: str) -> AgentError:
    """For an nsys that would not begin to collect."""
    failure, said = failures.explain(output), f"nsys said: {one_line(output) or 'nothing'}."
    if failure:
        return AgentError(f"{failure}\n{said}", failure.kind)
    return AgentError(f"a segment did not start.\n{said}")


def is_complaint(output: str) -> bool:
    """Whether nsys says that its flags are wrong. Unknown words are no complaint."""
    return bool(_WRONG_LINE.search(output))


def export_ending(kind: str) -> str:
    """What nsys puts after a report's name for this kind of export."""
    return _EXPORT_ENDINGS.get(kind, f".{kind}")


def events_folder(temp_folder: Path, job_environment: Mapping[str, str]) -> Path | None:
    """Where nsys keeps the events of an open segment. Only from 2025.3 does it say so."""
    if folder := job_environment.get("NSYS_SESSION_TEMP_DIR"):
        return Path(folder)
    if session_id := job_environment.get("NSYS_PROFILING_SESSION_ID"):
        return temp_folder / f"nvidia/nsight_systems/quadd_session_{session_id}"
    return None


def pci_address(text: str) -> str:
    """NVML writes the domain with eight digits, and nsys with four."""
    domain, _, rest = text.lower().partition(":")
    return f"{int(domain, 16):04x}:{rest}"


def retry_after_crash(
    attempt: Callable[[], _Result], recover: Callable[[], None] = lambda: None
) -> _Result:
    """On a busy machine nsys's helper can die as it starts. Only for use before the job begins."""
    crashes: list[AgentError] = []
    while len(crashes) < _CRASH_TRIES:
        try:
            return attempt()
        except AgentError as error:
            if error.code != "nsys_crashed" and not _CRASHED.search(str(error)):
                raise
            crashes.append(error)
            recover()
    raise crashes[0]


def _new_session_name() -> str:
    """`doctor` knows it as ours."""
    return f"dsw-agent-{os.urandom(6).hex()}"


def _supported_version(path: str, about: str) -> str | None:
    if not (match := re.search(r"version ((20[0-9]{2})\.([0-9]+)[0-9.]*)", about)):
        return None
    if (int(match[2]), int(match[3])) < OLDEST_VERSION:
        oldest = ".".join(map(str, OLDEST_VERSION))
        raise AgentError(
            f"{path} is nsys {match[1]}, and `profile` needs {oldest} or later.\n"
            "Install a newer Nsight Systems, or record in one slot with `dsw-agent run`.",
            "too_old",
        )
    return match[1]


def _names(help_text: str) -> frozenset[str]:
    headings = list(_HEADING.finditer(help_text))
    ends = [heading.start() for heading in headings[1:]] + [len(help_text)]
    return frozenset(
        heading["name"] + ending
        for heading, end in zip(headings, ends, strict=False)
        if "no longer supported" not in help_text[heading.end() : end]
        for ending in (heading["endings"] or "").split("|")
    )
