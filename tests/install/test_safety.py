"""Root refuses to run what another user can change, and its advice mends that."""

import re
import sys
import sysconfig

import pytest

from install.managers import CONFIG, daemons
from support.sandbox import GID, UID
from support.tools import ROOT

pytestmark = pytest.mark.long

AMPERFD, VENV = "/run/amperf/bin/amperfd", "/run/venv"
PACKAGES = f"{VENV}/lib/python{sysconfig.get_python_version()}/site-packages"


@pytest.fixture
def install(box):
    """From an environment in the sandbox, which borrows the real one's packages."""
    box.run(sys.executable, "-m", "venv", "--without-pip", VENV)
    box.write(f"{PACKAGES}/borrowed.pth", f"{sysconfig.get_path('purelib')}\n{ROOT / 'agent'}\n")
    box.write(f"{PACKAGES}/library/deep/module.py", "")
    box.write(AMPERFD, "#!/bin/sh\necho Collecting\n", 0o755)
    box.write(CONFIG, "")
    return lambda *flags: box.run(f"{VENV}/bin/python", "-m", "dsw_agent", "install", *flags)


@pytest.mark.parametrize(
    ("harm", "what", "why"),
    [
        (f"chmod o+w {CONFIG}", "the config", "can be written by anyone"),
        (f"chown {UID} /etc/dsw-agent", "the config", f"/etc/dsw-agent belongs to uid {UID}"),
        (f"chgrp {GID} {AMPERFD}; chmod g+w {AMPERFD}", "`amperf.path`", "by its group"),
        ("chmod o+w /run/amperf", "`amperf.path`", "/run/amperf can be written"),
        (f"rm {AMPERFD}; chmod o+w /run/amperf/bin", "`amperf.path`", "bin can be written"),
        (f"mv {AMPERFD} /run/home; ln -s ../../home/amperfd {AMPERFD}", "`amperf.path`", "/home"),
        (f"chown -R {UID} {VENV}", "the program", f"{VENV} belongs to"),
        (f"chmod o+w {VENV}/pyvenv.cfg", "the program", "pyvenv.cfg can be written"),
        (f"chmod o+w {PACKAGES}/library/deep/module.py", "the program", "module.py can be"),
    ],
)
def test_what_another_user_can_write_is_refused_until_the_advice_is_followed(
    box, install, harm, what, why
):
    box.sh(harm)
    done = install()
    assert done.returncode == 1
    assert f"another user could change {what}" in done.stderr
    assert why in done.stderr
    assert daemons(box) == []
    box.sh(re.search(r"Run `(.*)`", done.stderr)[1])
    assert install("--dry-run").returncode == 0


def test_a_shared_folder_is_safe_only_for_what_root_has_there_already(box, install):
    box.sh("mkdir -m 1777 /run/shared")
    box.write(CONFIG, "amperf: {path: /run/shared/amperfd}")
    assert "Use a place outside /run/shared" in install("--dry-run").stderr
    box.sh(f"cp {AMPERFD} /run/shared")
    assert install("--dry-run").returncode == 0


def test_roots_own_group_may_write_until_someone_else_joins_it(box, install):
    box.sh(f"chmod g+w {AMPERFD}; sed -i '/^[^:]*:[^:]*:[1-9][0-9]*:0:/d' /etc/passwd")
    assert install("--dry-run").returncode == 0
    box.sh("sed -i 's/^root:x:0:.*/root:x:0:sandbox-user/' /etc/group")
    assert "by its group (gid 0)" in install("--dry-run").stderr


def test_nobody_can_write_a_read_only_mount(box, install):
    box.sh(f"chown -R {UID} /run/amperf; mount --bind -o ro /run/amperf /run/amperf")
    assert install("--dry-run").returncode == 0
