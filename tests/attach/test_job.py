"""Finding a job's processes, ranks and GPUs."""

import subprocess
import sys

import psutil
import pytest

from dsw_agent.attach.job import Job
from dsw_agent.attach.pieces import Process
from dsw_agent.attach.stacks import fairly
from dsw_agent.errors import UsageError
from dsw_agent.host.gpus import Gpu
from support import nvml
from support.tools import until

# The device files are not in NVML's order, as in a container with some of the host's GPUs.
GPUS = [
    Gpu(index, nvml.uuid(index), "A100", bus_id=nvml.bus_id(index), minor=minor)
    for index, minor in enumerate((5, 4, 7, 6))
]
ALL = (4, 5, 6, 7)


def described(job):
    return [(m.rank, m.gpus, m.is_helper) for m in job.members]


def test_forked_workers_are_helpers_though_they_have_the_devices_open(jobs):
    rank = jobs.start("worker", "worker", gpus=[4], RANK=3)
    job = Job.named([rank.pid], GPUS)
    assert job.members[0].pid == rank.pid
    assert described(job) == [(3, (1,), False), (3, (), True), (3, (), True)]


def test_ranks_that_see_all_gpus_take_the_one_with_their_local_number(jobs):
    ranks = [
        jobs.start(gpus=ALL, RANK=4 + n, LOCAL_RANK=n, CUDA_VISIBLE_DEVICES="3,1") for n in (1, 0)
    ]
    job = Job.named([rank.pid for rank in ranks], GPUS)
    assert described(job) == [(4, (3,), False), (5, (1,), False)]
    assert job.gpu_numbers == [1, 3]


def test_one_process_may_use_every_gpu_that_it_sees(jobs):
    job = Job.named([jobs.start(gpus=ALL, LOCAL_RANK=0).pid], GPUS)
    assert described(job) == [(None, (0, 1, 2, 3), False)]


def test_open_devices_win_over_a_variable_that_the_job_has_changed(jobs):
    job = Job.named([jobs.start(gpus=[7], CUDA_VISIBLE_DEVICES=0).pid], GPUS)
    assert job.gpu_numbers == [2]


def test_a_launcher_is_a_helper_of_its_ranks(jobs):
    launch = (
        "import os, subprocess, sys\n"
        "ranks = [subprocess.Popen(sys.argv[1:], env=os.environ | {'RANK': r}) for r in '10']\n"
        "for rank in ranks: rank.wait()"
    )
    launcher = jobs.start("worker", prefix=[sys.executable, "-c", launch])
    until(lambda: jobs.ready() == 2)
    job = Job.named([launcher.pid], GPUS)
    assert [(rank, is_helper) for rank, _, is_helper in described(job)][:2] == [
        (0, False),
        (1, False),
    ]
    assert sorted(m.rank for m in job.members[2:] if m.pid != launcher.pid) == [0, 1]
    assert job.gpu_numbers == []


def test_new_workers_join_and_the_job_ends_without_its_orphans(jobs):
    rank = jobs.start(gpus=[5])
    job = Job.named([rank.pid], GPUS)
    (jobs.folder / "new-worker").touch()
    until(lambda: job.follow() or len(job.members) == 2)
    assert job.members[1].is_helper and not job.has_ended
    rank.kill()
    until(lambda: job.follow() or job.has_ended)
    assert psutil.Process(job.members[0].pid).is_running()


def test_a_process_that_has_ended_is_refused():
    (ended := subprocess.Popen(["true"])).wait()
    with pytest.raises(UsageError, match=f"there is no process {ended.pid}"):
        Job.named([ended.pid], GPUS)


def test_the_ranks_come_first_and_then_one_helper_of_each():
    members = [
        Process(pid, rank, is_helper=pid > 2) for pid, rank in enumerate([0, 1, 2, 0, 0, 1, 2])
    ]
    assert [member.pid for member in fairly(members)] == [0, 1, 2, 3, 5, 6, 4]
