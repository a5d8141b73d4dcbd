"""Reports hold the job's environment, so only their owner may read them."""

import os
from pathlib import Path

import pytest

from support.nsight import job
from support.tools import cli

pytestmark = pytest.mark.needs("nsys")


def test_every_file_of_a_run_is_private_and_the_jobs_own_are_not(lab):
    run = lab.profile("--trace-only", "--stats=true", job("range=x", "touch=own"), umask=0o002)
    assert run.wait() == 0
    files = [*run.folder.iterdir(), Path("out.nsys-rep"), Path("out.sqlite")]
    assert len(files) == 7
    assert {path.stat().st_mode & 0o777 for path in files} == {0o600}
    assert Path("own").stat().st_mode & 0o777 == 0o664


def test_the_environment_is_discarded_where_nsys_can_unless_the_line_says_otherwise(lab):
    lab.spoil_nsys(
        'case "$*" in *discard*) exit 0;;\n'
        '  [sp]*" --help") printf "\\t--discard-environment=\\n\\n";; esac'
    )

    def calls(flags):
        return cli("profile", "--dry-run", "--trace-only", "--", *lab.line(flags)).stdout

    assert "--discard-environment=true" in calls("")
    assert "--discard-environment=true" not in calls("--discard-environment=false")


def test_the_manifest_keeps_the_rank_that_the_environment_gave(lab):
    ranked = os.environ | {"RANK": "9", "WORLD_SIZE": "16"}
    run = lab.profile("--trace-only", job=job("range=x"), env=ranked)
    assert (run.wait(), run.manifest["rank"]) == (0, 9)
