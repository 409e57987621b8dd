"""Each replica on a host of its own. The first also has the lighthouse, under a name that is loopback to it."""

import re
import sys
import time

import pytest

from tests.harness import FOREVER, ROOT, wait_until
from tests.launching import BIN
from tests.programs import running

pytestmark = pytest.mark.system
SETTINGS = {"training.steps": FOREVER, "fault_tolerance.timeout": "2s", "fault_tolerance.heartbeat_timeout_ms": 1000}


@pytest.fixture
def cluster(network, new_job, tmp_path):
    hosts = [network.add("head"), network.add("nameless", resolves=False), network.add("third")]
    command = [
        *hosts[0].prefix,
        BIN / "titan-elastic",
        "lighthouse",
        "--bind=0.0.0.0:29510",
        "--heartbeat-timeout-ms=1000",
    ]
    with running(command, tmp_path / "lighthouse.log", cwd=ROOT):
        yield hosts, lambda **more: new_job(lighthouse="http://head:29510", **more)


def start(job, hosts):
    replicas = [job.start(number, hooks=[host.hook]) for number, host in enumerate(hosts)]
    job.wait_for_members(list(range(len(hosts))))
    return replicas


def trains_on(job, members):
    job.wait_for("step.committed", members=members, step=job.wait_for_members(members)["step"] + 5)


def test_the_job_trains_on_through_every_kind_of_cut(cluster):
    hosts, new_job = cluster
    job, (head, second, third) = new_job(size=3, settings=SETTINGS), hosts
    replicas = start(job, hosts)
    assert [e["door"].split(":")[0] for e in sorted(job.events("replica.started"), key=lambda e: e["replica"])] == [
        host.address for host in hosts
    ]
    cuts = {
        "off altogether": {third: [""], head: [f"ip saddr {third.address}"], second: [f"ip saddr {third.address}"]},
        "from its peers": {third: ["tcp sport != 29510"]},
        "from one peer": {third: [f"ip saddr {second.address}"], second: [f"ip saddr {third.address}"]},
    }
    for name, rules in cuts.items():
        since = time.time()
        for host, own in rules.items():
            host.block(*own)
        trains_on(job, [0, 1])
        if name == "from its peers":
            job.wait_for("quorum.waiting", replica=2, time=lambda t, s=since: t > s, reason=lambda r: head.address in r)
        for host in rules:
            host.block()
        job.wait_for_members([0, 1, 2])
    assert all(replica.alive for replica in replicas)
    job.stop()
    assert not job.events("run.rolled_back")
    job.assert_valid()


def test_a_stall_or_a_lost_lighthouse_drops_nobody_and_a_vanished_host_is_not_waited_for_as_a_collective_is(cluster):
    hosts, new_job = cluster
    # Had the survivors waited for the collective's deadline, the test would not finish.
    long = {"fault_tolerance.timeout": "900s", "comm.train_timeout_seconds": 1000}
    job, (head, second, third) = new_job(size=3, settings=SETTINGS | long), hosts
    start(job, hosts)
    second.block("")
    time.sleep(2)  # The fault itself.
    second.block()
    head.block(f"ip saddr {third.address} tcp dport 29510")
    job.wait_for("run.warning", replica=2, message=lambda message: "lighthouse" in message)
    trains_on(job, [0, 1, 2])
    assert not job.events("step.rejected") and not job.events("replica.dropped")
    head.block("")  # The leader goes, and the lighthouse with it.
    trains_on(job, [1, 2])
    head.block()
    job.wait_for_members([0, 1, 2])
    job.stop()
    assert not job.events("run.rolled_back")
    job.assert_valid()


def test_a_cut_in_the_middle_of_a_heal_harms_neither_side(cluster, tmp_path):
    hosts, new_job = cluster
    job = new_job(size=3, settings=SETTINGS)
    for number, host in enumerate(hosts[:2]):
        job.start(number, hooks=[host.hook, ("stall_heal", tmp_path / "sending", tmp_path / "cut")])
    job.start(2, hooks=[hosts[2].hook])
    job.wait_for_members([0, 1, 2])
    job.replicas[2].kill()
    job.start(2, hooks=[hosts[2].hook])
    wait_until((tmp_path / "sending").exists, "the heal")
    hosts[2].block("")
    (tmp_path / "cut").touch()
    job.wait_for("heal.failed", replica=2)
    trains_on(job, [0, 1])
    hosts[2].block()
    job.wait_for_members([0, 1, 2])
    job.stop()
    job.assert_valid()


def test_fixed_ports_and_a_narrow_range_pass_a_firewall_and_the_inspector_wants_the_secret(cluster):
    hosts, new_job = cluster
    for host in hosts:
        host.run("sysctl", "net.ipv4.ip_local_port_range=40000 40499")
        host.block("tcp flags syn tcp dport != { 29510, 29520, 29600-29601, 40000-40499 }")
    settings = {"fault_tolerance.port": 29600, "fault_tolerance.advertise_interface": "eth0", "inspector.port": 29520}
    settings |= {"resilience.run_workload_inspector_server": True, "inspector.host": "0.0.0.0"}
    job = new_job(size=2, settings=SETTINGS | settings)
    start(job, hosts[:2])[1].kill()
    job.start(1, hooks=[hosts[1].hook])
    job.wait_for("replica.healed")
    job.wait_for_members([0, 1])
    listening = re.findall(rf"{hosts[1].address}:(\d+)", hosts[1].run("ss", "-ltnH"))
    assert sorted(port for port in listening if not 40000 <= int(port) < 40500) == ["29600", "29601"]

    program = "import sys; from tests.programs import get;"
    program += "print(*(get(url, {'Authorization': sys.argv[1]})[0] for url in sys.argv[2:]))"
    urls = [f"http://{hosts[0].address}:29520/{page}" for page in ("healthz", "readyz", "metrics", "status", "stacks")]
    for secret, codes in (
        ("wrong", "200 200 200 401 401"),
        ((job.folder / "job/secret").read_text(), "200 200 200 200 200"),
    ):
        assert (
            hosts[2].run("env", "-C", ROOT, sys.executable, "-c", program, f"Bearer {secret}", *urls).strip() == codes
        )
    job.stop()
    job.assert_valid()


def test_a_replica_that_spans_two_hosts_restarts_and_heals(cluster):
    hosts, new_job = cluster
    settings = SETTINGS | {"resilience.inprocess_restart": True}
    job = new_job(size=2, ranks=2, settings=settings, faults=["kill:0@4"])
    for rank, host in enumerate(hosts[:2]):
        spanning = {"MASTER_ADDR": "head", "MASTER_PORT": "29400", "LOCAL_WORLD_SIZE": "1", "LOCAL_RANK": "0"}
        job.start(0, hooks=[host.hook], only=[rank], environ=spanning)
    job.start(1, hooks=[hosts[2].hook])
    job.wait_for("replica.healed", replica=0, rank=1)
    job.wait_for_members([0, 1])
    job.stop()
    assert {e["host"] for e in job.events("replica.started", replica=0, rank=lambda _: True)} == {"head", "nameless"}
    job.assert_valid()
