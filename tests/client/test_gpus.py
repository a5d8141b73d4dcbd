"""Slots on single GPUs: `--gpus`, `slot(gpus=)` and DSW_AGENT_GPUS."""

import os
import shlex

import pytest

import dsw_agent
from dsw_agent.client.gpus import ORDER, VARIABLE, VISIBLE, choose
from dsw_agent.client.launchers import picks
from support.nvml import (
    A100,
    DRIVER_NOT_LOADED,
    H20,
    NO_PERMISSION,
    bus_id,
    mig_uuid,
    stub_nvml,
    uuid,
)
from support.tools import DSW_AGENT, cli, until

pytestmark = pytest.mark.needs("gcc")

MIXED = (A100, A100._replace(mig_instances=2), H20)


@pytest.fixture
def see(monkeypatch, tmp_path):
    """Gives these GPUs to the processes that start from now on."""
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    def see(*gpus, **options):
        (folder := tmp_path / str(len(os.listdir(tmp_path)))).mkdir()
        for name, value in stub_nvml(folder, *gpus, **options).items():
            monkeypatch.setenv(name, value)

    return see


@pytest.fixture
def four(see, make_agent):
    see(*[A100] * 4)
    agent = make_agent(max_pause=600).start()
    until(lambda: agent.status()["gpus"])
    return agent


def cuda_variables(selection):
    return {name: value for name, value in selection.environment.items() if "CUDA" in name}


def refused(*arguments, **options):
    with pytest.raises(dsw_agent.AgentError) as failure:
        choose(*arguments, **options)
    assert failure.value.code == "usage"
    return str(failure.value)


def test_each_way_to_name_gpus_gives_whole_gpus_and_the_ids_for_cuda(see):
    see(*MIXED)
    instances = f"{mig_uuid(1, 1)},{mig_uuid(1, 0)}"
    for text, environment, numbers, visible in [
        ("2, 0,2", {"DSW_AGENT_GPUS": "1"}, [2, 0], f"{uuid(2)},{uuid(0)}"),
        (None, {"DSW_AGENT_GPUS": f"{uuid(1)},gpu-20C0"}, [1, 2], f"{uuid(1)},{uuid(2)}"),
        ("visible", {VISIBLE: instances}, [1], instances),
        (f"MIG-{uuid(1)}/1/0", {}, [1], f"MIG-{uuid(1)}/1/0"),
    ]:
        selection = choose(text, environment)
        assert selection.uuids == tuple(map(uuid, numbers))
        assert selection.pci_bus_ids == tuple(map(bus_id, numbers))
        assert cuda_variables(selection) == {VISIBLE: visible}
    assert choose(None, {"DSW_AGENT_GPUS": ""}) is choose("all", {"DSW_AGENT_GPUS": "1"}) is None


def test_the_job_gets_numbers_in_the_order_of_the_bus_even_on_mixed_models(see):
    see(A100, H20, A100)
    selection = choose(f"2,{uuid(1)}", {ORDER: "FASTEST_FIRST"})
    assert cuda_variables(selection) == {ORDER: "PCI_BUS_ID", VISIBLE: "2,1"}


@pytest.mark.parametrize(
    ("other", "why"),
    [
        (A100._replace(handle_error=NO_PERMISSION), "NVML cannot open GPU 0"),
        (A100._replace(mig_instances=-1), "GPU 0 is in MIG mode"),
        (A100._replace(number=5), "order of their bus ids"),
        (A100, "MPS server"),
    ],
)
def test_where_cuda_may_count_differently_numbers_are_neither_given_nor_trusted(
    see, tmp_path, other, why
):
    see(other, A100, A100)
    environment = {"CUDA_MPS_PIPE_DIRECTORY": str(tmp_path), ORDER: "PCI_BUS_ID"}
    if "MPS" in why:
        (tmp_path / "control").touch()
    assert cuda_variables(choose("1", environment)) == {VISIBLE: uuid(1)}
    assert choose("1", environment | {VISIBLE: "0,1,2"}).uuids == (uuid(1),)
    assert why in refused("visible", environment | {VISIBLE: "1"})
    assert why in refused("1", environment, command=["deepspeed", "train.py"])


def test_visible_leaves_the_variables_as_they_are(see):
    see(*[A100] * 3)
    for environment, numbers in [
        ({}, (0, 1, 2)),
        ({VISIBLE: "2, 0,"}, (2, 0)),
        ({VISIBLE: "GPU-10c0", ORDER: "FASTEST_FIRST"}, (1,)),
        ({VISIBLE: "1,2,3,0"}, (1, 2)),  # CUDA stops at a GPU that does not exist
    ]:
        selection = choose("visible", environment)
        assert (selection.numbers, cuda_variables(selection)) == (numbers, environment)


def test_a_job_is_never_moved_to_a_gpu_that_it_was_not_given(see):
    see(*[A100] * 4)
    assert "--gpus names GPU 0, which CUDA_VISIBLE_DEVICES=3 hides" in refused("0", {VISIBLE: "3"})
    assert "DSW_AGENT_GPUS names GPU 1," in refused(None, {VISIBLE: uuid(3), VARIABLE: "3,1"})
    assert "would see no GPU" in refused("0", {VISIBLE: "-1"})
    assert choose("3", {VISIBLE: "2,3"}).environment[VISIBLE] == "3"
    see(*MIXED)
    assert "names GPU 1," in refused("1", {VISIBLE: mig_uuid(1, 1)})
    assert choose(mig_uuid(1, 1), {VISIBLE: uuid(1)}).numbers == (1,)


@pytest.mark.parametrize(
    ("line", "gpus"),
    [
        ("deepspeed --num_gpus 2 train.py", ["0,1"]),
        ("nsys profile -o ds /env/bin/ds --master_port 1 --num_gpu=1 --module train", ["0"]),
        ("python -m deepspeed.launcher.runner --no_python -i localhost:3,1 ./train", ["1,3"]),
        ("deepspeed --exclude=localhost:0 train.py", ["1,2,3"]),
        ("deepspeed --include a:0@b train.py", ["0,1,2,3"]),
        ("deepspeed --num_nodes 2 train.py", [None]),
        (f"deepspeed --hostfile {__file__[:-3]}.none train.py", []),
        ("deepspeed --hostfile /etc/passwd train.py", [None]),
        ("""sh -c 'python prepare.py && deepspeed --include="localhost:2" train.py'""", ["2"]),
        ("accelerate launch --gpu_ids 0,1 train.py", ["0,1"]),
        ("nsys profile -e A=1,CUDA_VISIBLE_DEVICES=0,B=2 ./train", ["0"]),
        (f"env CUDA_VISIBLE_DEVICES={uuid(1)},2 ./train", [f"{uuid(1)},2"]),
        ("sh -c 'CUDA_VISIBLE_DEVICES=$1 ./train'", []),
        ("deepspeed --num_nodes 1 train.py --num_gpus 8", []),
        ("python train.py --strategy deepspeed --num_gpus 8 data", []),
    ],
)
def test_the_gpus_that_a_command_picks_itself_are_read_from_its_line(line, gpus):
    assert [pick.gpus for pick in picks(shlex.split(line), 4)] == gpus


def test_a_command_that_picks_gpus_outside_its_slot_is_refused_before_any_pause(four):
    for command in (["run", "--"], ["profile", "--", "nsys", "profile"]):
        line = [command[0], "--gpus", "1,2", *command[1:], "deepspeed", "--num_gpus=2", "train.py"]
        result = cli(*line)
        assert result.returncode == 125
        assert "`deepspeed --num_gpus 2` puts the job on GPU 0, outside the slot" in result.stderr
    assert four.amperf.pauses == []
    assert choose("1,2", {}, command=["deepspeed", "--include", "localhost:2", "train.py"])


def test_a_wrong_list_is_refused_with_its_cause_and_its_source(see):
    see(*MIXED)
    for text, environment, words in [
        ("3", {}, f"--gpus: there is no GPU 3. The GPUs here are:\n  0  {uuid(0)}  NVIDIA A100"),
        (None, {"DSW_AGENT_GPUS": "MIG-9"}, "DSW_AGENT_GPUS: there is no GPU MIG-9"),
        ("0-2", {}, "'0-2' is not a GPU number or UUID"),
        ("", {}, "'' is not a GPU number or UUID"),
        ("GPU-", {}, "matches more than one GPU"),
        ("visible", {"CUDA_VISIBLE_DEVICES": "0"}, "CUDA_VISIBLE_DEVICES is ambiguous"),
        ("visible", {"CUDA_VISIBLE_DEVICES": ""}, "would see no GPU"),
    ]:
        assert words in refused(text, environment)
    see(init=DRIVER_NOT_LOADED)
    with pytest.raises(dsw_agent.AgentError, match=r"cannot list the GPUs .*Driver Not Loaded"):
        choose("0", {})


def test_a_run_in_a_container_gets_its_own_gpu_beside_another_holder(four, see, monkeypatch):
    four.hold(gpus=[uuid(0)])
    see(A100._replace(number=3), A100._replace(number=7))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    result = cli("run", "--gpus", "visible", "--wait", 0, "--", "printenv", "CUDA_VISIBLE_DEVICES")
    assert (result.returncode, result.stdout) == (0, "0\n")
    assert len(four.amperf.pauses) == 1
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    result = cli("run", "--gpus", 1, "--", "true")
    assert result.returncode == 125 and f"knows no GPU {uuid(7)}" in result.stderr


def test_a_run_inside_a_slot_has_its_gpus_and_cannot_ask_for_more(four, monkeypatch):
    monkeypatch.setenv("DSW_AGENT_GPUS", "0,1")
    script = '"$0" run -- printenv CUDA_VISIBLE_DEVICES; unset CUDA_VISIBLE_DEVICES; '
    script += '"$0" run --gpus 1,2 -- true'
    result = cli("run", "--gpus", 2, "--", "sh", "-c", script, DSW_AGENT)
    assert (result.returncode, result.stdout) == (125, "2\n")
    assert f"inside slot 1, which does not have {uuid(1)}" in result.stderr


def test_a_slot_in_python_claims_gpus_and_hands_them_to_a_run_inside(four):
    with dsw_agent.slot(gpus=[1, 3]):
        assert dsw_agent.status()["holders"][0]["gpus"] == [uuid(1), uuid(3)]
        inside = cli("run", "--", "printenv", "CUDA_VISIBLE_DEVICES")
        assert inside.stdout == "1,3\n"
    assert "DSW_AGENT_GPUS" not in os.environ
    with dsw_agent.slot(gpus=0):
        assert dsw_agent.status()["holders"][0]["gpus"] == [uuid(0)]


def test_only_someone_who_waits_for_naming_no_gpus_is_told_about_the_flag(four):
    holder = four.hold(gpus=[uuid(0)], time=10)
    unnamed = four.spawn("run", "--", "true")
    until(lambda: four.status()["queue"])
    named = four.spawn("run", "--gpus", 0, "--", "true")
    until(lambda: len(four.status()["queue"]) == 2)
    holder.close()
    assert unnamed.communicate()[1].count("with --gpus") == 1
    assert "--gpus" not in named.communicate()[1]


def test_a_daemon_that_cannot_tell_gpus_apart_gives_all_and_the_user_is_told(see, make_agent):
    see(init=DRIVER_NOT_LOADED)
    make_agent().start()
    see(A100, A100)
    result = cli("run", "--gpus", 1, "--", "printenv", "CUDA_VISIBLE_DEVICES")
    assert result.stdout == "1\n" and "cannot tell the GPUs apart" in result.stderr
