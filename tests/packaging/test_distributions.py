"""A wheel and a git URL, each installed outside the checkout. They fetch the dependencies."""

import contextlib
import shutil
import subprocess
import sys

import pytest

from support.sandbox import Sandbox
from support.tools import ROOT, missing_tool


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree, committed to a repository of its own."""
    folder = tmp_path_factory.mktemp("repository")
    listed = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in filter(None, listed.split("\0")):
        if (ROOT / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name, follow_symlinks=False)
    git = ("git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@localhost")
    for words in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "All of it"]):
        run(*git, *words)
    return folder


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", folder, repository)
    return next(folder.glob("dsw_agent-*-py3-none-any.whl"))


@pytest.fixture
def git_url(repository):
    return f"git+{repository.as_uri()}"


@pytest.mark.long
@pytest.mark.needs("git", "python3.10", "python3.13")
@pytest.mark.parametrize(
    ("python", "source", "with_demo"),
    [
        ("python3.10", "wheel", True),
        ("python3.10", "git_url", False),
        ("python3.13", "wheel", False),
        ("python3.13", "git_url", True),
    ],
)
def test_install_and_demo_work_from_outside_the_checkout(request, python, source, with_demo):
    where = [python, "-c", "import sys; print(sys.base_prefix, end='')"]
    if not (home := subprocess.run(where, capture_output=True, text=True).stdout):
        missing_tool(f"{python} is on PATH but does not run")
    with contextlib.closing(Sandbox(home)) as box:
        venv = box.folder / "venv"
        run(python, "-m", "venv", "--without-pip", venv, umask=0o022)
        pip = (sys.executable, "-m", "pip", "--python", venv / "bin/python")
        run(*pip, "install", "--no-compile", request.getfixturevalue(source), umask=0o022)
        box.sh(f"mount -t tmpfs tmpfs {ROOT}")  # the checkout is gone
        program = venv / "bin/dsw-agent"

        assert box.sh(f"{program} install") == f"{program} install\n"
        assert box.sh(f"{program} run -- echo hello") == "hello\n"
        assert "ok       daemon" in box.run(program, "doctor").stdout
        assert "[report]" in box.run(program, "report", "/run").stderr
        package, first = next(venv.glob("lib/python*/site-packages/dsw_agent")), box.pids("serve")
        (package / "version.py").touch()  # an upgrade that keeps the version, as one from git may
        box.sh(f"{program} install")
        assert box.pids("serve") not in ([], first)
        box.sh(f"{program} install --undo")
        for installed, original in (
            (box.path("/etc/dsw-agent/agent.yaml"), "config/agent.yaml"),
            (package / "install/dsw-agent.service", "systemd/dsw-agent.service"),
        ):
            assert installed.read_text() == (ROOT / original).read_text()

        if with_demo:
            assert "AMPerf is SIMULATED" in box.sh(f"{program} demo", user=source == "git_url")
        else:
            box.sh(f"{program} install; {program} status; {program} install --undo", user=True)
        assert box.pids("serve") == []
