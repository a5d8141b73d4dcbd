"""GPU detection, through the real pynvml and a stub of NVIDIA's library."""

import asyncio
import ctypes.util

import pynvml
import pytest

from dsw_agent.host import gpus
from support import nvml
from support.nvml import A100, H20, Gpu, stub_nvml
from support.tools import cli, until

pytestmark = pytest.mark.needs("gcc")


@pytest.fixture
def detect(tmp_path, monkeypatch):
    def detect(*cards, timeout=60, **options):
        for name, value in stub_nvml(tmp_path, *cards, **options).items():
            monkeypatch.setenv(name, value)
        return gpus.inventory(timeout)

    return detect


def test_each_gpu_has_its_ids_and_those_of_its_mig_instances(detect):
    found = detect(*nvml.EIGHT[:7], A100._replace(mig_instances=2))
    assert [(gpu.index, gpu.uuid, gpu.name, gpu.bus_id) for gpu in found.gpus] == [
        (index, nvml.uuid(index), "NVIDIA A100", nvml.bus_id(index)) for index in range(8)
    ]
    instances = (nvml.mig_uuid(7, 0), nvml.mig_uuid(7, 1))
    assert [gpu.mig_uuids for gpu in found.gpus] == [()] * 7 + [instances]
    assert asyncio.run(gpus.detect()) == found


OLD_PYNVML = """
exec(open({path!r}).read())
del nvmlGpmQueryDeviceSupport
for name in ("nvmlDeviceGetName", "nvmlDeviceGetUUID", "nvmlSystemGetDriverVersion"):
    globals()[name] = lambda *arguments, new=globals()[name]: new(*arguments).encode()
"""


def test_a_pynvml_that_returns_bytes_and_lacks_new_functions_works(detect, tmp_path, monkeypatch):
    """As release 11.4 of the PyPI package `pynvml` does, which hides NVIDIA's module."""
    (tmp_path / "pynvml.py").write_text(OLD_PYNVML.format(path=pynvml.__file__))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert detect(H20).gpus == (
        gpus.Gpu(0, nvml.uuid(0), "NVIDIA H20", "hopper", bus_id=nvml.bus_id(0), minor=0),
    )


def test_every_architecture_is_named_and_only_hopper_does_without_a_pause(detect):
    found = detect(*(Gpu("card", number) for number in [*range(2, 14), 14, 0xFFFFFFFF]))
    assert " ".join(gpu.architecture for gpu in found.gpus) == (
        "kepler maxwell pascal volta turing ampere ada hopper blackwell dla dla rubin "
        "unknown unknown"
    )
    exempt = [gpu for gpu in found.gpus if gpus.Inventory((gpu,)).why_pause() is None]
    assert [gpu.architecture for gpu in exempt] == ["hopper"]


def test_one_other_gpu_among_hoppers_needs_the_pause(detect):
    assert detect(H20, A100, H20).why_pause() == "GPU 1 is Ampere, not Hopper"


def test_a_gpu_is_never_classified_by_its_name(detect):
    assert detect(Gpu("NVIDIA H100", 8, 8)).why_pause()
    assert not detect(Gpu("NVIDIA L20X", 9, 8)).why_pause()


def test_an_old_driver_is_judged_by_compute_capability(detect):
    found = detect(H20, A100, Gpu("newer", 10, 10), old_driver=True)
    assert [gpu.architecture for gpu in found.gpus] == ["hopper", "unknown", "unknown"]


@pytest.mark.parametrize(
    ("init", "words"),
    [
        (nvml.DRIVER_NOT_LOADED, "Driver Not Loaded"),
        (nvml.VERSION_MISMATCH, "mismatch"),
        ("crash", "crashed"),
    ],
)
def test_a_driver_that_fails_means_a_pause(detect, init, words):
    assert words in detect(H20, init=init).why_pause()


def test_a_driver_that_hangs_means_a_pause(detect):
    assert "did not answer within 1s" in detect(H20, init="hang", timeout=1).why_pause()
    assert "did not answer within 1s" in asyncio.run(gpus.detect(1)).why_pause()


@pytest.mark.parametrize(
    ("error", "words"), [(nvml.GPU_IS_LOST, "lost"), (nvml.NO_PERMISSION, "Permissions")]
)
def test_a_gpu_that_cannot_be_asked_means_a_pause(detect, error, words):
    found = detect(H20, H20._replace(handle_error=error))
    assert found.gpus[0].architecture == "hopper"
    assert words in found.why_pause()


def test_no_gpu_means_a_pause(detect):
    assert "lists none" in detect().why_pause()


@pytest.mark.skipif(bool(ctypes.util.find_library("nvidia-ml")), reason="a real NVML is installed")
def test_no_library_means_a_pause():
    assert "Library Not Found" in asyncio.run(gpus.detect(60)).why_pause()


def test_on_hopper_amperfd_is_never_asked_to_pause_yet_the_queue_applies(make_agent, tmp_path):
    agent = make_agent(pause="auto", environment=stub_nvml(tmp_path, H20, H20)).start()
    holder = agent.hold()
    assert holder.grant["seconds"] is None
    waiter = agent.acquire(time=7200)
    assert waiter.expect("queued")["eta"] is None
    holder.close()
    assert waiter.expect("granted")["seconds"] == pytest.approx(7200, abs=5)
    waiter.close()
    assert cli("run", "--", "true").returncode == 0
    assert agent.amperf.calls("pause") == agent.amperf.calls("resume") == agent.gaps() == []
    assert agent.metric("pause_required") == 0
    assert agent.metric("gpu_info", architecture="hopper", name="NVIDIA H20") == 2
    assert "2 x NVIDIA H20 (hopper)" in cli("status").stdout


def test_slots_are_refused_while_the_named_amperfd_is_missing(make_agent, tmp_path):
    agent = make_agent(pause="auto", environment=stub_nvml(tmp_path, A100))
    agent.amperf.vanish()
    agent.start()
    assert agent.status()["monitor"]["state"] == "absent"
    assert "no amperfd at the config's `amperf.path`" in cli("run", "--", "true").stderr
    agent.amperf.appear()
    assert "lasts" in cli("run", "--", "true").stderr
    assert len(agent.settled()) == 1
    assert until(lambda: agent.status()["gpus"])[0]["uuid"] == nvml.uuid(0)
    agent.amperf.vanish()
    assert cli("run", "--", "true").returncode == 125


def test_hopper_needs_no_amperfd_even_if_the_config_names_one(make_agent, tmp_path):
    agent = make_agent(pause="auto", environment=stub_nvml(tmp_path, H20))
    agent.amperf.vanish()
    assert agent.start().hold().grant["seconds"] is None


def test_a_hung_nvml_blocks_neither_the_socket_nor_a_scrape(make_agent, tmp_path):
    agent = make_agent(pause="auto", environment=stub_nvml(tmp_path, H20, init="hang")).start()
    assert agent.acquire().expect("queued")["reason"] == "detecting"
    assert agent.metric("queue_length") == 1
    assert agent.stop() == 0
