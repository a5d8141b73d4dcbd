"""Does nsys's --export and --stats for each report, outside the slot."""

import contextlib
import os
from pathlib import Path

from dsw_agent.errors import AgentError
from dsw_agent.host.disk import bytes_under
from dsw_agent.profiling.manifest import Segment
from dsw_agent.profiling.nsys.binary import export_ending
from dsw_agent.profiling.nsys.plan import Plan
from dsw_agent.profiling.recording.limits import Limits
from dsw_agent.profiling.run_folder import RunFolder, make_private

_EXPORT_GROWTH = 5  # an export is at least about this many times its report


def make(
    plan: Plan, folder: RunFolder, limits: Limits, stdout: int, segment: Segment, report: Path
) -> None:
    for kind in plan.exports:
        target = folder.file(segment.index, export_ending(kind))
        try:
            if limits.bytes_for_exports() < _EXPORT_GROWTH * bytes_under(report):
                raise AgentError("there is not enough space")
            plan.nsys.export(report, kind, target, (), limits.bytes_for_exports)
        except (AgentError, OSError) as error:
            folder.warn(f"{report.name} was not exported as {kind}: {error}.")
            continue
        make_private(target)
        folder.update(segment, exports=[*segment.exports, target.name])
        if plan.stats and kind == "sqlite":
            tables = plan.nsys.run("stats", "--quiet", str(target), patience=None)[1].encode()
            with contextlib.suppress(OSError):
                (copy := target.with_suffix(".stats.txt")).write_bytes(tables)
                folder.update(segment, exports=[*segment.exports, copy.name])
            os.write(stdout, tables)
