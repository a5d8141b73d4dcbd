"""Starting and stopping."""

import os
import signal
import socket
import stat
import subprocess
import sys

import pytest
import yaml

from support.tools import DSW_AGENT, cli, until


def with_changes(agent, **changes):
    path = agent.folder / "other.yaml"
    path.write_text(yaml.safe_dump(yaml.safe_load(agent.config.read_text()) | changes))
    return path


@pytest.mark.skipif(os.path.exists("/run/amperf"), reason="a real AMPerf is installed")
def test_with_no_gpu_and_no_amperf_it_serves_and_says_what_it_found(make_agent):
    agent = make_agent(pause="auto")
    agent.use_default_amperfd()
    agent.start()
    assert cli("run", "--", "true").returncode == 0
    until(lambda: "Found " in agent.log.read_text())
    assert "Slots need no pause: there is no amperfd" in agent.log.read_text()
    assert stat.S_IMODE(agent.socket.stat().st_mode) == 0o660
    assert stat.S_IMODE(agent.state_dir.stat().st_mode) == 0o700


def test_always_without_an_amperfd_refuses_slots(make_agent):
    agent = make_agent()
    agent.amperf.vanish()
    assert agent.start().acquire().expect("error")["code"] == "no_amperf"


def test_sigterm_stops_the_holder_then_resumes_then_exits(make_agent):
    agent = make_agent(max_pause=600, margin=30, evict_after=60).start()
    holder, waiter = agent.hold(), agent.acquire()
    waiter.expect("queued")
    agent.process.terminate()
    assert holder.expect("stop")["reason"] == "shutdown"
    assert waiter.expect("error")["code"] == agent.acquire().expect("error")["code"] == "shutdown"
    assert agent.amperf.paused
    holder.close()
    assert agent.process.wait(60) == 0
    assert agent.amperf.pauses[0]["ended_by"] == "agent"
    assert agent.socket.parent.is_dir() and not agent.socket.exists()


def test_sigterm_does_not_wait_beyond_the_margin_for_a_holder_that_stays(agent):
    agent.hold()
    assert agent.stop() == 0
    assert agent.amperf.pauses[0]["ended_by"] == "agent"


def test_sigterm_with_an_amperf_that_will_not_resume_exits_1_and_the_next_daemon_resumes(agent):
    holder = agent.hold()
    agent.amperf.fail("resume", *["fail"] * 100)
    holder.close()
    assert agent.stop() == 1
    assert "could not be resumed" in agent.log.read_text()
    agent.amperf.fail("resume")
    agent.start().settled()
    assert agent.amperf.pauses[0]["ended_by"] == "agent"


def test_a_second_daemon_on_the_same_socket_or_state_refuses_to_start(agent):
    same_socket = cli("serve", "--config", with_changes(agent, state_dir="elsewhere"))
    assert same_socket.returncode == 1 and "another daemon is listening" in same_socket.stderr
    same_state = cli("serve", "--config", with_changes(agent, socket="other.sock"))
    assert same_state.returncode == 1 and "using the state folder" in same_state.stderr
    assert agent.status()["event"] == "status"


def test_a_stale_socket_does_not_block(agent):
    agent.kill()
    assert agent.socket.exists()
    assert agent.start().hold()


def test_a_file_in_the_sockets_place_is_left_alone(make_agent):
    agent = make_agent()
    agent.socket.parent.mkdir()
    agent.socket.write_text("precious")
    result = cli("serve", "--config", agent.config)
    assert result.returncode == 1 and "is not a socket" in result.stderr
    assert agent.socket.read_text() == "precious"


def test_a_metrics_port_in_use_is_named(make_agent):
    with socket.create_server(("127.0.0.1", 0)) as squatter:
        address = f"127.0.0.1:{squatter.getsockname()[1]}"
        result = cli("serve", "--config", make_agent(listen=address).config)
    assert result.returncode == 1 and f"cannot serve metrics at {address}" in result.stderr


def test_systemd_hears_ready_then_the_watchdog_then_stopping(make_agent):
    agent = make_agent()
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(str(agent.folder / "notify"))
        systemd.settimeout(60)
        agent.environment = {"NOTIFY_SOCKET": systemd.getsockname(), "WATCHDOG_USEC": "1500000"}
        agent.start()
        assert [systemd.recv(99) for _ in range(3)] == [b"READY=1", b"WATCHDOG=1", b"WATCHDOG=1"]
        agent.process.terminate()
        until(lambda: systemd.recv(99) == b"STOPPING=1")


def test_a_log_that_nobody_reads_holds_up_nothing(make_agent):
    agent = make_agent(pause="never")
    agent.process = subprocess.Popen(
        [DSW_AGENT, "serve", "--config", agent.config], stderr=subprocess.PIPE
    )
    until(agent.answers)
    peer = agent.connect()
    for _ in range(100):  # 200 kB of log, three times what a pipe holds
        peer.send("acquire", note="x" * 1000).expect("granted")
        peer.send("release").expect("released")


def test_a_waiting_run_outlasts_an_orderly_restart(agent):
    holder = agent.hold()
    run = agent.spawn("run", "--", sys.executable, "-c", "print('ran')")
    run.stderr.readline()
    agent.process.send_signal(signal.SIGTERM)
    holder.expect("stop")
    holder.close()
    agent.process.wait(60)
    agent.start()
    assert run.communicate()[0] == "ran\n"
    assert agent.amperf.breaches == []
