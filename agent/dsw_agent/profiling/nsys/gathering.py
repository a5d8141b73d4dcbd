"""Brings home all that nsys has left of a segment, wherever it lies."""

import contextlib
import re
import shutil
from collections.abc import Iterable
from pathlib import Path

from dsw_agent.errors import AgentError
from dsw_agent.host.disk import Space, bytes_under
from dsw_agent.host.nsys.export import import_raw
from dsw_agent.profiling import manifest
from dsw_agent.profiling.run_folder import make_private

_TEMP_FILE = r"(?m)^(?:Generating '|\s+)(.+/nsys-report-\w+(?:\.\d+)?\.(?:qdstrm|nsys-rep))'?$"
_IMPORT_SECONDS = 120
_IMPORT_BYTES_A_SECOND = 2e6  # a twentieth of its speed on two cores


def import_again(stem: Path, importer: Path | None, temp: Path) -> None:
    """nsys's importer can fail on good data, and nsys then leaves that in the report's place."""
    spaces = Space(stem.parent), Space(temp)
    for raw in manifest.reports_of(stem, ".qdstrm"):
        if importer and not (report := raw.with_suffix(".nsys-rep")).exists():
            patience = _IMPORT_SECONDS + bytes_under(raw) / _IMPORT_BYTES_A_SECOND
            with contextlib.suppress(AgentError, OSError):  # nsys's first reason is reported
                import_raw(importer, raw, report, lambda: min(s.left() for s in spaces), patience)
                raw.unlink()


def gather(stem: Path, output: str, raw: Iterable[Path]) -> tuple[list[Path], list[Path]]:
    """Bring a segment's files into its folder, as far as possible. Returns reports and remains.

    A capture range that has only raw data keeps its place among the reports.
    """
    folder = stem.parent
    reports = manifest.reports_of(stem)
    made = {stem.name, *(report.stem for report in reports)}
    reports += (path for path in manifest.reports_of(stem, ".qdstrm") if path.stem not in made)
    reports.sort(key=lambda path: (len(path.stem), path.stem))
    remains = sorted(set(folder.glob(f"{stem.name}.*qdstrm")) - set(reports))
    strays = [
        *filter(Path.exists, dict.fromkeys([*map(Path, re.findall(_TEMP_FILE, output)), *raw]))
    ]
    if any(stray.suffix == ".nsys-rep" for stray in strays):
        reports = [path for path in reports if path.stem != stem.name]  # it was in nsys's way
    for stray in strays:
        endings = ("".join(stray.suffixes), f".{len(reports) + 1}{stray.suffix}", f".{stray.name}")
        names = (folder / f"{stem.name}{ending}" for ending in endings)
        target = next(name for name in names if not name.exists())
        try:
            shutil.move(stray, target)
        except OSError:
            with contextlib.suppress(OSError):
                target.unlink()
            target = stray
        is_home = target != stray and target.suffix == ".nsys-rep"
        (reports if is_home else remains).append(target)
    for path in (*reports, *remains):
        make_private(path)
    return reports, remains
