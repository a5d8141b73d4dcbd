"""When a slot ends, real nsys stops collecting and its report is kept."""

import contextlib
import os
import shlex
import sqlite3
import subprocess

import psutil
import pytest

from dsw_agent.host.nsys import session as nsys_sessions
from support.nsight import NO_CPU_DATA, job, nsight
from support.tools import cli, gone, until


class Scene:
    def __init__(self, agent, folder):
        self.agent, self.folder, self.nsys = agent, folder, str(nsight().nsys)

    def run(self, *command):
        run = self.agent.spawn("run", "--time", "10m", "--", *command)
        until((self.folder / "ready").exists)
        return run

    def profile(self, output, *command):
        return [self.nsys, "profile", "--trace=nvtx", *NO_CPU_DATA, "-o", output, *command]

    def launch(self, name):
        words = ["launch", f"--session-new={name}", *job(f"touch={name}", "until=end")]
        launch = subprocess.Popen([self.nsys, *words], stdout=subprocess.DEVNULL)
        until((self.folder / name).exists)
        return launch

    def states(self):
        table = subprocess.check_output([self.nsys, *nsys_sessions.LIST], text=True)
        return {session.name: session.state for session in nsys_sessions.parse(table)}

    def ranges(self, name):
        export = [self.nsys, "export", "--type=sqlite", f"{name}.nsys-rep"]
        subprocess.run(export, check=True, capture_output=True)
        with contextlib.closing(sqlite3.connect(f"{name}.sqlite")) as database:
            return database.execute("SELECT count(*) FROM NVTX_EVENTS").fetchone()[0]

    def processes(self):
        """Those that this test started, known by their TMPDIR."""
        everyone = psutil.process_iter(["environ"])
        ours = (p for p in everyone if (p.info["environ"] or {}).get("TMPDIR") == str(self.folder))
        return [process for process in ours if process.pid != os.getpid()]

    def helper(self):
        return next(p for p in self.processes() if nsys_sessions.helper_session(p.cmdline()))

    def until_free(self):
        until(lambda: not self.agent.status()["holders"])


@pytest.fixture
def scene(make_agent, tmp_path, monkeypatch):
    def scene(margin=2, evict_after=60):
        agent = make_agent(pause="never", margin=margin, evict_after=evict_after).start()
        monkeypatch.setenv("TMPDIR", str(tmp_path))
        monkeypatch.chdir(tmp_path)
        made.append(Scene(agent, tmp_path))
        return made[0]

    made = []
    yield scene
    for process in made[0].processes() if made else ():
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


def test_nsys_may_write_past_eviction_but_the_job_is_killed_and_the_slot_is_free(scene):
    scene = scene(margin=5, evict_after=6)
    flood = shlex.join(job("flood=20000", "pid=ready", "until=end"))
    run = scene.run(*scene.profile("out", "sh", "-c", f"trap '' INT TERM; exec {flood}"))
    stubborn, helper = psutil.Process(int((scene.folder / "ready").read_text())), scene.helper()
    scene.agent.ask("cancel", id=1)
    until(lambda: "Collection" not in scene.states().values())
    helper.suspend()  # as if the report were huge
    scene.until_free()
    assert stubborn.is_running()
    until(lambda: gone(stubborn))
    helper.resume()
    assert run.wait(60) == 124 and "Waiting for nsys to write its report" in run.stderr.read()
    assert scene.ranges("out") >= 20000


@pytest.mark.parametrize("launcher", [[], ["timeout", "100"]], ids=["alone", "under timeout"])
def test_a_report_that_is_being_written_when_the_slot_ends_is_kept(scene, launcher):
    scene = scene()
    run = scene.run(*launcher, *scene.profile("out", *job("flood=30000", "touch=ready")))
    until(lambda: "Generation" in scene.states().values())
    scene.agent.ask("cancel", id=1)
    run.communicate()
    assert scene.ranges("out") == 30000


def test_a_script_keeps_every_event_and_starts_no_second_profile_outside_the_slot(scene):
    scene = scene(margin=25)
    first = scene.profile("first", *job("trap=0", "flood=20000", "touch=ready", "until=end"))
    second = scene.profile("second", *job("until=end"))
    run = scene.run("bash", "-c", f"{shlex.join(first)}; {shlex.join(second)}; echo $? >code")
    scene.agent.ask("cancel", id=1)
    output, _ = run.communicate()
    assert run.returncode == 124 and output.count("SIGINT") == 1
    assert f"{scene.folder}/first.nsys-rep\n" in output and "%]" not in output
    assert scene.ranges("first") >= 20000
    assert (scene.folder / "code").read_text() == "137\n"


@pytest.mark.long
def test_a_job_is_not_interrupted_while_it_hands_over_a_million_ranges(scene):
    scene = scene(margin=25)
    run = scene.run(*scene.profile("out", *job("flood=1000000", "touch=ready", "until=end")))
    scene.agent.ask("cancel", id=1)
    run.communicate()
    assert run.returncode == 124
    assert scene.ranges("out") >= 1_000_000


@pytest.mark.long
def test_a_slot_lasts_while_the_session_that_it_started_collects(scene):
    scene = scene()
    launches = [scene.launch("ours"), scene.launch("theirs")]
    start = f"{scene.nsys} start {shlex.join(NO_CPU_DATA)} --session=$0 -o $0"

    result = cli("run", "--", "sh", "-c", f"sleep 0.1; {start}; true", "ours")
    assert result.returncode == 0 and "session ours is still collecting" in result.stderr
    subprocess.run(["sh", "-c", start, "theirs"], check=True)
    assert scene.agent.status()["holders"]
    scene.agent.ask("cancel", id=1)
    scene.until_free()
    assert scene.states()["ours"] != "Collection"
    until(lambda: scene.states() == {"ours": "Launched", "theirs": "Collection"})
    assert scene.ranges("ours") > 0

    cli("run", "--", scene.nsys, "start", *NO_CPU_DATA, "--session", "ours", "-o", "again")
    assert scene.agent.status()["holders"]
    assert cli("run", "--wait", 0, "--", scene.nsys, "stop", "--session=ours").returncode == 0
    scene.until_free()
    assert [launch.poll() for launch in launches] == [None, None]
    (scene.folder / "end").touch()
    assert [launch.wait(60) for launch in launches] == [0, 0]


def test_the_table_and_the_helper_are_read_in_every_spelling():
    table = """\
              ID         TIME                       STATE LAUNCH NAME
          114386        00:00                  Collection      1 [default]
         1017766     01:00:01                    Launched      1 my session
"""
    assert nsys_sessions.parse(table) == [
        ("114386", "Collection", "[default]"),
        ("1017766", "Launched", "my session"),
    ]
    for words in (["--session-name=S"], ["--session-name", "S", "--shm-name", "x"]):
        assert nsys_sessions.helper_session(["nsys", "--start-agent", *words]) == "S"
    assert nsys_sessions.helper_session(["nsys", "profile", "job", "--start-agent"]) is None
