"""`install` with the default paths, in a machine of the test's own."""

import json
import shlex
import sys

import pytest

from install.managers import (
    CONFIG,
    DROP_IN,
    SOCKET,
    SUPERVISORCTL,
    UNIT,
    daemons,
    lay_out_supervisord,
    pretend_systemd,
    start_supervisord,
)
from support.amperf import Amperf
from support.sandbox import GID, GROUP, USER
from support.tools import DSW_AGENT, ROOT, until

pytestmark = pytest.mark.long

needs_supervisord = pytest.mark.needs("supervisord")
WAYS = {
    "in the background": lambda box: None,
    "under DSW's supervisord": start_supervisord,
    "under systemd": pretend_systemd,
}


@pytest.fixture(params=[pytest.param(way, marks=needs_supervisord) for way in WAYS])
def way(request, box):
    WAYS[request.param](box)
    return request.param


def install(box, *flags, **options):
    done = box.cli("install", *flags, **options)
    assert done.returncode == 0, done.stderr
    return done


def status(box, **options):
    return json.loads(box.cli("status", "--json", **options).stdout)


def written(box):
    return box.sh("cd /run/layers; find etc/upper var-lib/upper /var/log -type f | sort")


def hold_a_slot(box):
    box.spawn(DSW_AGENT, "run", "--", "sleep", "100")
    return until(lambda: status(box)["holders"])[0]


def test_it_can_be_previewed_run_twice_and_undone(box, way):
    before = written(box)
    assert f"would start the daemon {way}" in install(box, "--dry-run").stderr
    assert (written(box), daemons(box)) == (before, [])

    first = install(box, "--group", GROUP, "--listen", "9900")
    assert f"the daemon runs {way}" in first.stderr
    assert status(box, user=True, groups=[GID])["metrics"] == "127.0.0.1:9900"
    assert "may not use" in box.cli("status", user=True).stderr
    [pid] = daemons(box)

    assert "nothing to do" in box.run("sh", "-c", first.stdout).stderr  # the startup line
    assert "would stop" in install(box, "--undo", "--dry-run").stderr
    assert daemons(box) == [pid]

    install(box, "--undo")
    assert daemons(box) == []
    left = {line.rpartition("/")[2] for line in set(written(box).split()) - set(before.split())}
    assert left - {"daemon.log", "dsw-agent.log"} == {"agent.yaml", "ledger.sqlite3"}
    assert "nothing to do" in install(box, "--undo").stderr


def test_an_edited_config_is_reloaded_and_only_some_keys_need_a_restart(box, way):
    install(box)
    folder, first, holder = box.path(SOCKET).parent.stat().st_ino, daemons(box), hold_a_slot(box)
    box.write(CONFIG, edited := "amperf:\n  cooldown: 7s  # mine\nslots: {margin: 20s}\n")
    assert "reload the config" in install(box).stderr
    assert box.path(CONFIG).read_text() == edited
    now = status(box)
    assert (now["limits"]["cooldown"], now["holders"][0]["state"]) == (7, "running")
    assert daemons(box) == first

    box.write(CONFIG, edited + "metrics: {listen: 9900}\n")
    refused = box.cli("install")
    assert refused.returncode == 1 and "must stop to change `metrics.listen`" in refused.stderr
    box.cli("cancel", str(holder["id"]))
    until(lambda: not status(box)["holders"])
    install(box)
    assert status(box)["metrics"] == "127.0.0.1:9900"
    assert len(daemons(box)) == 1
    assert box.path(SOCKET).parent.stat().st_ino == folder


def test_systemctl_reload_reaches_the_daemon_and_fails_on_a_wrong_config(box):
    pretend_systemd(box)
    box.write(CONFIG, start := "socket: /run/else $where/a.sock\n")
    install(box)
    box.write(CONFIG, start + "retention: 7d\n")
    assert "retention" in box.sh("systemctl reload dsw-agent 2>&1")
    box.write(CONFIG, start + "retension: 7d\n")
    done = box.run("systemctl", "reload", "dsw-agent")
    assert done.returncode != 0 and "unknown key 'retension'" in done.stderr


def reloads(box):
    return len(box.sh("cat /run/systemd/reloads 2>/dev/null || true"))


def test_systemd_reloads_its_units_only_when_one_has_changed(box):
    pretend_systemd(box)
    install(box)
    for edit in ("retention: 7d", "metrics: {listen: 9900}"):  # a reload, and a restart
        box.write(CONFIG, edit)
        install(box)
    box.sh(f"kill {daemons(box)[0]}")
    until(lambda: not daemons(box))
    install(box)
    assert reloads(box) == 1
    box.write(CONFIG, "metrics: {listen: 9900}\nslots: {margin: 20s}")  # the time to stop grows
    install(box)
    assert reloads(box) == 2


def test_a_reload_that_could_take_gpus_from_containers_is_refused_with_its_fix(box):
    pretend_systemd(box)
    # The GPU is a second node of /dev/zero, in the sandbox's own /dev.
    box.sh(
        "mkdir /run/dev; mount -t tmpfs tmpfs /run/dev; cp -a /dev/null /dev/urandom /run/dev; "
        "cp -a /dev/zero /run/dev/nvidia0; mount --bind /run/dev /dev"
    )
    install(box, "--dry-run")  # no container runs
    box.write(f"/run/systemd/docker-{'0a' * 32}.scope", "")
    before, refused = written(box), box.cli("install")
    assert refused.returncode == 1 and "create-dev-char-symlinks" in refused.stderr
    assert (written(box), reloads(box), daemons(box)) == (before, 0, [])

    box.sh(refused.stderr.partition("without nvidia-ctk:")[2])
    install(box)
    box.sh("rm -r /dev/char")
    box.write(CONFIG, "metrics: {listen: 9900}")
    install(box)  # a restart needs no reload
    assert "create-dev-char-symlinks" in box.cli("install", "--undo").stderr
    assert (reloads(box), len(daemons(box))) == (1, 1)


def test_a_failed_first_start_gives_the_daemons_words_and_leaves_nothing_in_the_way(box, way):
    listen = "import socket, time; s = socket.create_server(('127.0.0.1', 9839)); print(); "
    box.spawn(sys.executable, "-uc", f"{listen}time.sleep(100)").stdout.readline()
    done = box.cli("install")
    assert done.returncode == 1
    assert "did not start: cannot serve metrics at 127.0.0.1:9839" in done.stderr
    assert not any(box.path(path).exists() for path in (CONFIG, DROP_IN, UNIT))
    install(box, "--listen", "off")
    assert status(box)["metrics"] is None


def test_odd_characters_in_a_path_reach_the_daemon_as_they_are(box, way):
    path = """/run/a b ;c #d %n %(here)s $HOME ${HOME} "e" 'f' \\g é/agent.yaml"""
    done = install(box, "--config", path)
    assert box.pids("serve", path)
    assert shlex.split(done.stdout)[-1] == path


@needs_supervisord
def test_a_daemon_that_was_started_by_hand_is_handed_over(box):
    start_supervisord(box)
    box.write(CONFIG, "")
    box.cli("serve", "--detach")
    [by_hand] = daemons(box)
    install(box)
    [installed] = daemons(box)
    assert installed != by_hand


def test_the_config_that_it_writes_is_the_commented_sample(box):
    install(box)
    assert box.path(CONFIG).read_text() == (ROOT / "config/agent.yaml").read_text()


def test_a_flag_that_disagrees_with_the_config_is_refused(box):
    box.write(CONFIG, "retention: 7d\n")
    done = box.cli("install", "--group", GROUP)
    assert done.returncode == 2
    assert f"Set `socket_group: {GROUP}` there" in done.stderr
    assert (box.path(CONFIG).read_text(), daemons(box)) == ("retention: 7d\n", [])


def test_a_wrong_config_or_a_held_slot_leaves_the_running_daemon_alone(box):
    install(box)
    running, holder = daemons(box), hold_a_slot(box)
    box.write(CONFIG, "retension: 7d\n")
    assert "unknown key 'retension'" in box.cli("install").stderr
    box.write(CONFIG, "state_dir: /var/lib/other\n")
    for flags in ([], ["--undo"]):
        done = box.cli("install", *flags)
        assert done.returncode == 1
        assert f"dsw-agent cancel {holder['id']}" in done.stderr
    assert daemons(box) == running
    assert status(box)["holders"][0]["state"] == "running"


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--group", "no-such-group"], "'no-such-group' is not a group"),
        (["--listen", "9839\nsocket: /x"], "is not an address"),
        (["--undo", "--listen", "9839"], "--undo takes neither"),
        (["--config", "/run/a\n[program:b]"], "unprintable character"),
    ],
)
def test_a_wrong_flag_is_named_and_nothing_is_written(box, flags, words):
    before, done = written(box), box.cli("install", *flags)
    assert done.returncode == 2
    assert words in done.stderr
    assert written(box) == before


def test_a_socket_in_an_unusual_place_comes_with_the_line_that_clients_need(box):
    box.write(CONFIG, "socket: /run/elsewhere/a.sock\n")
    assert "export DSW_AGENT_SOCKET=/run/elsewhere/a.sock" in install(box).stderr


def test_a_daemon_in_another_container_is_not_signalled(box):
    install(box)
    running = daemons(box)
    done = box.run("unshare", "--pid", "--fork", "--mount-proc", DSW_AGENT, "install", "--undo")
    assert done.returncode == 1
    assert "runs in another container" in done.stderr
    assert daemons(box) == running


@needs_supervisord
def test_an_ordinary_user_gets_a_daemon_of_their_own_and_a_line_that_root_can_run(box):
    start_supervisord(box)
    line = install(box, user=True).stdout
    assert box.cli("run", "--", "echo", "hello", user=True).stdout == "hello\n"
    install(box, "--undo", user=True)
    assert daemons(box) == []

    box.sh(line)
    assert box.sh(f"stat -c %U /proc/{daemons(box)[0]}") == f"{USER}\n"
    login = {"XDG_RUNTIME_DIR": "/run/home"}  # which the startup script did not have
    assert status(box, user=True, env=login)["holders"] == []
    assert not box.path(CONFIG).exists()
    assert "only root's daemon" in box.cli("install", "--group", GROUP, user=True).stderr


def test_an_ordinary_user_gets_no_second_daemon_beside_the_systems(box):
    install(box, "--group", GROUP)
    assert "serves you too" in install(box, user=True, groups=[GID]).stderr
    assert "socket_group" in box.cli("install", user=True).stderr
    assert len(daemons(box)) == 1


@needs_supervisord
def test_supervisord_restarts_a_killed_daemon_and_resumes_amperf_when_it_stops(box):
    amperf = Amperf(box.folder / "amperf")
    box.write(CONFIG, f"amperf: {{path: {amperf.path}}}\nslots: {{margin: 2s}}\n")
    supervisord = start_supervisord(box)
    install(box)
    [first] = daemons(box)
    box.sh(f"kill -KILL {first}")
    until(lambda: box.cli("status").returncode == 0)

    hold_a_slot(box)
    assert amperf.paused
    box.run(*SUPERVISORCTL, "shutdown")
    supervisord.wait(60)
    assert [pause["ended_by"] for pause in amperf.pauses] == ["agent"]

    start_supervisord(box)  # as at the next start of an instance that keeps its disk
    until(lambda: box.cli("status").returncode == 0)


@needs_supervisord
def test_supervisord_keeps_trying_after_many_failed_starts(box):
    start_supervisord(box)
    install(box)
    script = box.path("/etc/dsw-agent/start.sh")
    good = script.read_text()
    until(lambda: "RUNNING" in box.run(*SUPERVISORCTL, "status").stdout)
    script.write_text("echo >> /run/failed-starts; exit 1\n")
    box.sh(f"kill {daemons(box)[0]}")
    until(lambda: (tries := box.path("/run/failed-starts")).exists() and tries.stat().st_size >= 4)
    script.write_text(good)
    until(box.path(SOCKET).exists)
    assert status(box)["holders"] == []


@needs_supervisord
def test_the_platforms_own_programs_are_not_restarted(box):
    theirs = DROP_IN.replace("dsw-agent", "notebook")
    box.write(theirs, "[program:notebook]\ncommand=sleep 1000\n")
    start_supervisord(box)
    running = until(lambda: box.pids("sleep", "1000"))
    box.write(theirs, "[program:notebook]\ncommand=sleep 2000\n")
    install(box)
    install(box, "--undo")
    assert box.pids("sleep", "1000") == running


@needs_supervisord
def test_a_supervisord_that_does_not_answer_is_passed_over_but_still_tidied(box):
    lay_out_supervisord(box)
    box.write(DROP_IN, "; from an earlier install\n")
    assert "runs in the background" in install(box).stderr
    install(box, "--undo")
    assert (daemons(box), box.path(DROP_IN).exists()) == ([], False)


@needs_supervisord
def test_a_supervisord_that_reads_no_drop_ins_is_named(box):
    start_supervisord(box)
    conf = box.path(SUPERVISORCTL[2])
    conf.write_text(conf.read_text().partition("[include]")[0])
    done = box.cli("install")
    assert done.returncode == 1
    assert f"supervisord did not load {DROP_IN}" in done.stderr
