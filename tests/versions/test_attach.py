import gzip
import os
from pathlib import Path

from attach.conftest import attach, jobs  # noqa: F401


def test_attach_keeps_the_metrics_and_no_environment(lab, agent, jobs, attach, monkeypatch):  # noqa: F811
    lab.with_gpus(agent)
    monkeypatch.setenv("PATH", str(Path(lab.nsys).parent), prepend=os.pathsep)
    run = attach("--time=1s", jobs.start("--token=s3cret", TOKEN="s3cret").pid, metrics=True)
    assert run.wait() == 0 and run.segments("ok")
    for path in run.folder.iterdir():
        assert path.suffix in (".json", ".gz", ".sqlite")
        assert b"s3cret" not in (gzip.decompress if path.suffix == ".gz" else bytes)(
            path.read_bytes()
        )
    assert run.report()["stacks"]
    assert list(lab.temp.glob("dsw-agent-*")) == []
