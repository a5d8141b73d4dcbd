"""What the user's line asks for, and the ncu call for each segment."""

import os
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from dsw_agent.client.gpus import ORDER, VISIBLE
from dsw_agent.errors import UsageError
from dsw_agent.profiling.command import Command, locate
from dsw_agent.profiling.manifest import segment_stem
from dsw_agent.profiling.ncu import refusals
from dsw_agent.profiling.ncu.binary import Ncu
from dsw_agent.profiling.ncu.line import Line, Setting, read_config, split
from dsw_agent.profiling.options import Options
from dsw_agent.profiling.output_names import Output
from dsw_agent.profiling.run_folder import Names

REPORT_SUFFIX = ".ncu-rep"
RANGE_FLAGS = ("launch-skip", "launch-count", "kill")
_OUTPUT_FLAGS = ("export", "force-overwrite", "log-file", "quiet")


class Range(NamedTuple):
    """Of the launches that match the user's filters."""

    skip: int
    limit: int | None  # how many at most

    def flags(self) -> list[str]:
        skip = [f"--launch-skip={self.skip}"] if self.skip else []
        return skip + ([f"--launch-count={self.limit}"] if self.limit else [])


@dataclass(frozen=True)
class Plan:
    found: Command
    options: Options
    ncu: Ncu
    line: Line
    program: str  # the job's, as ncu finds it
    values: dict[str, str | None]  # the line's settings over those of ncu's config file
    names: Names
    wanted: Range

    @property
    def folder(self) -> Path:
        return self.names.folder

    @property
    def has_communicator(self) -> bool:
        """With one, ncu can profile kernels that wait for each other, such as NCCL's."""
        return self.values.get("communicator", "none") != "none"

    @property
    def echo(self) -> str | None:
        """Where the user expects ncu's messages: a file, "stdout", "stderr" or nowhere."""
        return None if "quiet" in self.values else self.values.get("log-file") or "stdout"

    def report(self, index: int) -> Path:
        return self.folder / f"{segment_stem(index)}{REPORT_SUFFIX}"

    def log(self, index: int) -> Path:
        return self.report(index).with_suffix(".log")

    def call(self, index: int, launches: Range) -> list[str]:
        if self.options.relaunch:
            flags = self.line.flags_without(*_OUTPUT_FLAGS, *RANGE_FLAGS) + launches.flags()
            flags += ["--kill=yes"] if launches.limit else []
        else:
            flags = self.line.flags_without(*_OUTPUT_FLAGS)
        if not self.values.keys() & {"export", "page"}:
            flags.append("--page=details")  # what ncu prints when it keeps no report
        flags.append(export_flag(self.report(index)))
        flags.append(f"--log-file={self.log(index)}")
        return self.line.with_flags(self.found, flags)

    def shell_line(self, flags: list[str]) -> str:
        """A call with no job, for the user to type. It sees the same GPUs as the job."""
        given = self.found.environment
        words = [f"{name}={shlex.quote(given[name])}" for name in (ORDER, VISIBLE) if name in given]
        return " ".join([*words, shlex.join([self.found.words[0], *flags])])


def export_flag(path: Path | str) -> str:
    return f"--export={str(path).replace('%', '%%')}"


def make(found: Command, options: Options) -> Plan:
    refusals.check_options(options)
    if options.gpus:
        found = found._replace(environment=found.environment | options.gpus.environment)
    ncu = Ncu(found)
    line = split(ncu, found.words[1:])
    refusals.check_line(found, line)
    # This check must write no file, and a relaunch brings the count that --kill needs.
    left_out = (*_OUTPUT_FLAGS, "kill") if options.relaunch else _OUTPUT_FLAGS
    config = ncu.check_flags(line.flags_without(*left_out))
    values = (read_config(ncu, config) if config else {}) | dict(line.settings)
    if options.relaunch and (reason := refusals.why_no_relaunch(values)):
        raise UsageError(reason)
    refusals.check_devices(values, options.gpus)
    program = _program(found, line.job)
    wanted = Range(_number(values, "launch-skip") or 0, _number(values, "launch-count"))
    return Plan(found, options, ncu, line, program, values, _names(found, options, values), wanted)


def _program(found: Command, job: list[str]) -> str:
    if not job:
        raise UsageError("the ncu line names no program to profile.")
    if os.path.isfile(job[0]) and os.access(job[0], os.X_OK):  # ncu looks here first
        return os.path.abspath(job[0])
    return locate(job[0], found.environment)


def _number(values: dict[str, str | None], name: str) -> int | None:
    if (text := values.get(name)) is None:
        return None
    if not (text.isascii() and text.isdecimal()):  # ncu would read -1 as four billion
        raise UsageError(f"ncu's {Setting(name, text)} is not a whole number of launches.")
    return int(text)


def _names(found: Command, options: Options, values: dict[str, str | None]) -> Names:
    if values.get("export") == "":
        raise UsageError("ncu's --export is empty: give a name for the run's folder.")
    output = Output("ncu", options.out, values.get("export"), "force-overwrite" in values)
    if unset := output.unset_variables(found.environment):  # plain ncu fails too
        raise UsageError(f"ncu's -o names the variable {unset[0]}, which is not set.")
    return output.names(found.environment)
