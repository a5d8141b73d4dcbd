"""NVML's values during a gap, through the real pynvml and a stub of NVIDIA's library."""

import os
import signal

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from support import nvml
from support.nvml import A100, stub_nvml
from support.tools import cli, gone, until

pytestmark = pytest.mark.needs("gcc")
NAMES = ("gpu_utilization_ratio", "gpu_memory_used_bytes", "gpu_power_watts")


def values(agent):
    """For each GPU that has any, its three values."""
    families = {family.name: family for family in text_string_to_metric_families(agent.scrape())}
    found = {}
    for position, name in enumerate(NAMES):
        for sample in families[f"dsw_agent_{name}"].samples:
            gpu = int(sample.labels["gpu"])
            assert sample.labels["uuid"] == nvml.uuid(gpu)
            found.setdefault(gpu, [None] * 3)[position] = sample.value
    return found


def samplers(agent):
    found = []
    for child in psutil.Process(agent.process.pid).children():
        try:
            found += [child] if "dsw_agent.host.nvml_sampler" in child.cmdline() else []
        except psutil.NoSuchProcess:
            continue
    return found


def start(make_agent, tmp_path, *gpus, **options):
    agent = make_agent(environment=stub_nvml(tmp_path, *gpus), **options).start()
    until(lambda: agent.status()["gpus"])
    return agent


def test_each_fault_leaves_out_only_its_own_values_and_sampling_ends_with_the_gap(
    make_agent, tmp_path
):
    agent = start(
        make_agent,
        tmp_path,
        A100._replace(utilization_percent=nvml.HANGS),
        A100._replace(handle_error=nvml.GPU_IS_LOST),
        A100._replace(utilization_percent=0, power_milliwatts=-nvml.NOT_SUPPORTED),
        A100._replace(memory_used_bytes=-nvml.GPU_IS_LOST),
    )
    assert (values(agent), samplers(agent)) == ({}, [])
    holder = agent.hold()
    expected = {0: [None, 2**30, 250], 2: [0, 2**30, None], 3: [0.8, None, 250]}
    until(lambda: values(agent) == expected)
    assert agent.gaps()[0]["gpu_utilization"] == 0.4
    [sampler] = samplers(agent)
    holder.close()
    (gap,) = agent.settled()
    assert (gap["gpu_utilization"], values(agent)) == (0.4, {})
    assert " 40% " in cli("gaps").stdout
    until(lambda: not sampler.is_running())


def test_someone_elses_pause_is_sampled_too_and_its_mean_outlasts_a_restart(make_agent, tmp_path):
    agent = start(make_agent, tmp_path, A100, poll=0.3)
    agent.amperf.by_hand("--pause", "-t", 30)
    until(lambda: [gap["gpu_utilization"] for gap in agent.gaps()] == [0.8])
    [orphan] = samplers(agent)
    agent.kill()
    agent.environment = stub_nvml(tmp_path, A100._replace(utilization_percent=20))
    agent.start()
    until(lambda: values(agent))
    assert 0.2 < agent.gaps()[0]["gpu_utilization"] < 0.8
    until(lambda: gone(orphan))
    [sampler] = samplers(agent)
    assert agent.stop() == 0 and not sampler.is_running()


def test_a_sampler_that_dies_leaves_no_old_values_and_harms_no_slot(make_agent, tmp_path):
    agent = start(make_agent, tmp_path, A100)
    agent.hold()
    until(lambda: values(agent))
    os.kill(samplers(agent)[0].pid, signal.SIGKILL)
    until(lambda: not values(agent))
    assert agent.status()["holders"][0]["state"] == "running"
    until(lambda: "No GPU values" in agent.log.read_text())
