"""Remembers where runs recorded, for `runs --all`, and to say how one ended."""

import contextlib
import glob
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path

from dsw_agent import protocol
from dsw_agent.errors import AgentError, UsageError
from dsw_agent.profiling import manifest
from dsw_agent.profiling.manifest import FOLDER_SUFFIX, Manifest
from dsw_agent.profiling.on_demand import registry
from dsw_agent.profiling.run_folder import LOG_NAME


def name_of(folder: Path) -> str:
    """What a run in this folder is called, unless the user names it."""
    return folder.name.removesuffix(FOLDER_SUFFIX) or folder.name


def remember(name: str, folder: Path) -> None:
    key = hashlib.sha256(os.fsencode(folder)).hexdigest()[:16]
    with contextlib.suppress(OSError):  # a home that cannot be written costs only this list
        _links_folder().mkdir(0o700, parents=True, exist_ok=True)
        for link in _links():
            if link.suffix == f".{key}" or _was_deleted(link.readlink()):
                link.unlink()
        (_links_folder() / f"{name}.{key}").symlink_to(folder)


def known() -> Iterator[tuple[str, Path, Manifest]]:
    """Each run's name, folder and manifest, the latest first. Live ones are among them."""
    seen: set[Path] = set()
    for link in _links():
        with contextlib.suppress(OSError):
            latest = link.readlink()
            for folder in [latest, *sorted(_moved_aside(latest))]:
                with contextlib.suppress(UsageError):
                    if folder not in seen:
                        seen.add(folder)
                        yield link.stem, folder, manifest.load(folder)


def describe(name: str | None = None) -> str | None:
    """How this run, or else the latest, ended."""
    for found, folder, run in known():
        if name in (None, found) and run.state != "running":
            how = (
                "was killed"
                if run.exit_code is None
                else f"has ended with exit code {run.exit_code}"
            )
            log = f" Its log is {folder / LOG_NAME}." if (folder / LOG_NAME).exists() else ""
            return f"Run {found} {how}.{log}"
    return None


def choose_live(name: str | None) -> str:
    """The run that `capture` or `stop` means. Its folder's name will do."""
    live = registry.names()
    if name and name not in live:
        name = name_of(Path(name))
    if name in live or (name is None and len(live) == 1):
        return name or live[0]
    listing = f"Your live runs are {', '.join(live)}." if live else ""
    if name is None and live:
        raise UsageError(f"name the run.\n{listing}")
    missing = "you have no live run." if name is None else f"you have no live run named {name!r}."
    hints = [*filter(None, [describe(name), listing])] or ["`dsw-agent profile` starts one."]
    raise AgentError("\n".join([missing, *hints]), "no_run")


def _moved_aside(folder: Path) -> Iterator[Path]:
    return folder.parent.glob(f"{glob.escape(folder.name)}.old[0-9]*")


def _was_deleted(folder: Path) -> bool:
    return not (folder.exists() or any(_moved_aside(folder)))


def _links_folder() -> Path:
    return Path(protocol.user_state_dir(), "runs", registry.owner())


def _links() -> list[Path]:
    """The latest first."""
    with contextlib.suppress(OSError):
        return sorted(_links_folder().iterdir(), key=lambda link: -link.lstat().st_mtime)
    return []
