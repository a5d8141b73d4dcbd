"""Has nsys make one file from another, without filling the disk."""

import math
import os
import re
import shutil
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from dsw_agent.errors import AgentError
from dsw_agent.host.nsys.call import Call, one_line

_WATCH_SECONDS = 0.02
_UNKNOWN_OPTION = re.compile(r"unrecognised option|usage: nsys export", re.IGNORECASE)


def export(
    program: str,
    report: Path,
    kind: str,
    target: Path,
    tables: Iterable[str] = (),
    *,
    spare_bytes: Callable[[], float],
    environment: Mapping[str, str] = os.environ,
) -> None:
    """Stops once `spare_bytes()` is negative. After a failure there is no `target`.

    The error's code is `no_space`, `too_old` (nsys 2023 lacks tables and Parquet) or `failed`.
    """
    words = [program, "export", "--quiet=true", "--force-overwrite=true", f"--type={kind}"]
    if names := ",".join(tables):
        words.append(f"--tables={names}")
    _make([*words, f"--output={target}", str(report)], target, spare_bytes, environment)


def import_raw(
    importer: Path, raw: Path, target: Path, spare_bytes: Callable[[], float], patience: float
) -> None:
    """Makes a report of a `.qdstrm` file. It stops and fails as `export` does."""
    words = [str(importer), "--input-file", str(raw), "--output-file", str(target)]
    _make(words, target, spare_bytes, os.environ, patience)


def _make(
    words: list[str],
    target: Path,
    spare_bytes: Callable[[], float],
    environment: Mapping[str, str],
    patience: float = math.inf,
) -> None:
    until = time.monotonic() + patience
    # In a shared TMPDIR, nsys deletes the files of another version's live session.
    with tempfile.TemporaryDirectory(prefix="dsw-agent-export-") as temp:
        private = {**environment, "TMPDIR": temp, "LC_ALL": "C"}
        call = Call(words, private)
        try:
            while call.is_running() and spare_bytes() >= 0 and time.monotonic() < until:
                time.sleep(_WATCH_SECONDS)
        finally:
            call.kill()
    fits = spare_bytes() >= 0
    if fits and call.succeeded and target.exists():
        return
    if target.is_dir():
        shutil.rmtree(target)
    elif target.exists():
        target.unlink()
    if not fits:
        raise AgentError("there is not enough space", "no_space")
    code = "too_old" if _UNKNOWN_OPTION.search(call.output) else "failed"
    raise AgentError(one_line(call.output).rstrip(":") or "it wrote nothing", code)
