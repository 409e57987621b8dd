import pytest

from titan_elastic.config.errors import BadInput
from titan_elastic.launch.placement import Placement, take_placement

TRAINER = {
    "JOB_COMPLETION_INDEX": "3",
    "PET_NNODES": "4",
    "PET_NODE_RANK": "3",
    "PET_NPROC_PER_NODE": "auto",
    "PET_MASTER_ADDR": "run-0-node-0-0.run-0",
    "PET_MASTER_PORT": "29500",
}


def test_kubeflow_trainer_gives_the_index_the_group_and_the_names():
    placement = take_placement(dict(TRAINER))
    assert (placement.index, placement.ranks_per_host) == (3, None)
    assert [placement.group_size(hosts) for hosts in (1, 2, 4)] == [4, 2, 1]
    assert [placement.host_name(index, None) for index in (0, 2)] == ["run-0-node-0-0.run-0", "run-0-node-0-2.run-0"]
    assert take_placement(TRAINER | {"PET_NPROC_PER_NODE": "8"}).ranks_per_host == 8
    with pytest.raises(BadInput, match=r"4 hosts .* no multiple of --hosts-per-replica 3"):
        placement.group_size(3)


def test_a_pytorchjobs_workers_count_from_zero_after_its_master():
    placement = take_placement({"PET_NNODES": "4", "PET_NODE_RANK": "3", "PET_MASTER_ADDR": "run-master-0"})
    assert [placement.host_name(index, None) for index in (0, 2)] == ["run-master-0", "run-worker-1"]


def test_torchrun_keeps_only_the_variables_that_do_not_place_it():
    environ = TRAINER | {"PET_RDZV_ENDPOINT": "first:29400", "PET_STANDALONE": "1", "PET_TEE": "3"}
    take_placement(environ)
    assert environ == {"JOB_COMPLETION_INDEX": "3", "PET_TEE": "3"}


def test_a_job_that_may_be_one_of_many_does_not_say_how_large_the_group_is():
    assert take_placement({"PET_NNODES": "1", "PET_NODE_RANK": "0"}) == Placement()
    assert take_placement(TRAINER | {"TITAN_ELASTIC_REPLICA_ID": "0"}).group_size(4) is None
    assert take_placement(TRAINER | {"PET_NNODES": "2:4"}).group_size(1) is None


def test_slurm_decides_alone():
    assert take_placement(TRAINER | {"SLURM_PROCID": "0"}) == Placement(0)


def test_the_flag_names_the_hosts_and_is_asked_for_where_nothing_else_does():
    placement = take_placement(dict(TRAINER))
    assert [placement.host_name(2, hosts) for hosts in ("a,b,c", "pod-{}.svc")] == ["c", "pod-2.svc"]
    for placed, hosts in [(placement, "a,b"), (Placement(3), None), (Placement(3, first_host="10.0.0.10"), None)]:
        with pytest.raises(BadInput, match="needs --hosts, with the name of host 2"):
            placed.host_name(2, hosts)
