"""Has nsys export a report, without filling the disk."""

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
    # In a shared TMPDIR, nsys deletes the files of another version's live session.
    with tempfile.TemporaryDirectory(prefix="dsw-agent-export-") as temp:
        private = {**environment, "TMPDIR": temp, "LC_ALL": "C"}
        call = Call([*words, f"--output={target}", str(report)], private)
        try:
            while call.is_running() and spare_bytes() >= 0:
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
