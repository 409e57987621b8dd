import json
import re
import subprocess
import time
import urllib.parse

import pytest
import yaml

from tests.harness import FOREVER, ROOT, free_port, wait_until
from tests.programs import get, need, running

pytestmark = pytest.mark.system
FOLDER = ROOT / "dashboards"
PANELS = json.loads((FOLDER / "titan-elastic.json").read_text())["panels"]
QUERIES = [target["expr"] for panel in PANELS for target in panel["targets"] if "expr" in target]
RULES = [rule["expr"] for rule in yaml.safe_load((FOLDER / "alerts.yml").read_text())["groups"][0]["rules"]]


def test_the_alerts_fire_for_a_sick_run_and_no_other():
    for words in (
        ["check", "config", FOLDER / "prometheus.yml"],
        ["test", "rules", ROOT / "tests/fixtures/alerts-test.yml"],
    ):
        done = subprocess.run([need("promtool"), *words], capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr


def test_the_compose_file_mounts_every_file_and_publishes_only_on_loopback():
    services = yaml.safe_load((FOLDER / "compose.yml").read_text())["services"].values()
    mounted = {volume.split(":")[0].removeprefix("./") for service in services for volume in service["volumes"]}
    assert mounted == {path.name for path in FOLDER.iterdir()} - {"compose.yml"}
    assert all(yaml.safe_load((FOLDER / name).read_text()) for name in mounted)
    assert all(port.startswith("127.0.0.1:") for service in services for port in service.get("ports", []))


def collectors_name(metric):
    """By the specification's rules for Prometheus compatibility, which the Collector follows."""
    name = metric.name.replace(".", "_")
    unit = {"s": "seconds", "By": "bytes", "1": "ratio"}.get(metric.unit) if metric.unit[0] != "{" else None
    name += f"_{unit}" if unit and unit not in name.split("_") else ""
    return name + ("_total" if metric.WhichOneof("data") == "sum" else "")


def report_mfu():
    from titan_elastic.titan import metrics

    metrics.ON_CPU = False


def test_every_panel_has_data_from_a_run_with_a_fault(new_job, collector, tmp_path):
    program, receiver, web = need("prometheus"), collector("http/protobuf"), f"127.0.0.1:{free_port()}"
    settings = {"resilience.run_workload_inspector_server": True, "telemetry.endpoint": receiver.url}
    settings |= {"telemetry.export_interval_seconds": 0.5, "fault_tolerance.absence_steps": FOREVER}
    settings |= {"validation.enable": True, "validation.dataset_path": ROOT / "tests/fixtures/data.jsonl"}
    settings |= {"validation.freq": 50, "validation.steps": 1, "training.steps": FOREVER, "checkpoint.interval": 50}
    job = new_job(size=2, settings=settings, hooks=[(report_mfu,)])
    ports = [free_port(), free_port()]
    config = yaml.safe_load((FOLDER / "prometheus.yml").read_text()) | {"rule_files": [str(FOLDER / "alerts.yml")]}
    config["global"]["scrape_interval"] = "500ms"
    config["scrape_configs"][0]["static_configs"][0]["targets"] = [f"127.0.0.1:{port}" for port in ports]
    (tmp_path / "prometheus.yml").write_text(yaml.safe_dump(config))
    began = time.time()

    def ask(query):
        query = query.replace("$run", "run").replace("$__rate_interval", "5s")
        words = urllib.parse.urlencode({"query": query, "start": began, "end": time.time(), "step": 0.25})
        code, text = get(f"http://{web}/api/v1/query_range?{words}")
        assert code in (0, 200, 503), text
        rows = json.loads(text)["data"]["result"] if code == 200 else []
        return {row["metric"].get("subject"): [v for _, v in row["values"] if v != "NaN"] for row in rows}

    def start(replica):
        return job.start(replica, settings={"inspector.port": ports[replica]})

    def shows(pattern):
        return re.fullmatch(pattern, "".join(ask(QUERIES[0]).get("1", [])))

    command = [program, f"--config.file={tmp_path}/prometheus.yml", f"--storage.tsdb.path={tmp_path}/data"]
    with running([*command, f"--web.listen-address={web}"], tmp_path / "prometheus.log"):
        _, victim = start(0), start(1)
        wait_until(lambda: shows("1+"), "the join", every=0.25)
        victim.kill()
        wait_until(lambda: shows("1+0+"), "the drop", every=0.25)
        start(1)
        wait_until(lambda: shows("1+0+1+"), "the return", every=0.25)
        for query in QUERIES:
            wait_until(lambda query=query: any(ask(query).values()), query, patience=20, every=0.25)
        for name in set(re.findall(r"titan_elastic_\w+", " ".join(RULES))):
            assert ask(name), name
    scraped = set(re.findall(r"# TYPE (titan_elastic\w+)", get(f"http://127.0.0.1:{ports[0]}/metrics")[1]))
    job.stop()
    scopes = [s for r in receiver.received["metrics"] for each in r.resource_metrics for s in each.scope_metrics]
    assert {collectors_name(metric) for scope in scopes for metric in scope.metrics} == scraped
    page = (ROOT / "docs" / "watching.md").read_text()
    assert [name for name in scraped if f"`{name.removeprefix('titan_elastic_')}`" not in page] == []
