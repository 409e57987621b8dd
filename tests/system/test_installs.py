"""As a user would have it: installed into a new environment, or run by TorchTitan's own entry point."""

import os
import subprocess

import pytest

from tests.harness import ROOT
from tests.launching import BIN
from titan_elastic.history.verify import examine

pytestmark = pytest.mark.system
UV = ROOT / ".uv" / "bin" / "uv"


def run(*command, **options):
    done = subprocess.run([str(word) for word in command], capture_output=True, text=True, timeout=900, **options)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.soak)])
def test_the_demo_runs_from_any_folder_after_an_install(tmp_path, source):
    environ = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "VIRTUAL_ENV")}
    if source == "wheel":
        run(UV, "build", "--wheel", "--out-dir", tmp_path, ROOT)
    package = next(tmp_path.glob("*.whl")) if source == "wheel" else f"git+{ROOT.as_uri()}"
    (elsewhere := tmp_path / "some where é").mkdir()
    run(UV, "venv", "--python", BIN / "python", tmp_path / "env", cwd=elsewhere)
    run(
        UV,
        "pip",
        "install",
        "--python",
        tmp_path / "env",
        "--constraint",
        ROOT / "requirements.lock",
        package,
        cwd=elsewhere,
    )
    command = tmp_path / "env" / "bin" / "titan-elastic"
    assert "PROBLEM" not in run(command, "doctor", cwd=elsewhere, env=environ)
    output = run(command, "demo", cwd=elsewhere, env=environ)
    for line in (
        "bit-identical in replicas 0, 1 at step 80",
        "Failed:   replica 1, kill in step 20",
        "Verify:   valid",
    ):
        assert line in output
    assert output.splitlines()[-1] == f"Report:   {elsewhere / 'outputs/demo/report.html'}"
    assert "injected: kill" in (elsewhere / "outputs/demo/report.html").read_text()


def test_stock_torchtitan_runs_the_elastic_recipe(tmp_path):
    recipe = ["--module", "examples.elastic_llama3", "--config", "elastic", "--output-dir", tmp_path]
    run(BIN / "torchrun", "--standalone", "--local-addr=127.0.0.1", "-m", "torchtitan.train", *recipe, cwd=ROOT)
    tree, verdict = examine(tmp_path)
    assert (verdict.word, [event["step"] for event in tree.named("checkpoint.saved")]) == ("valid", [5, 10])
    assert tree.surviving()[-1].loss < tree.surviving()[0].loss


def test_a_recipe_by_module_and_config_survives_a_kill(new_job):
    recipe = ["--module", "examples.elastic_llama3", "--config", "plain"]
    job = new_job(size=2, faults=["kill:1@3"], together={6: 2}, recipe=recipe)
    job.settings = {"model.hf_assets_path": "none", "fault_tolerance.enable": True, "fault_tolerance.group_size": 2}
    survivor, victim = job.start_all()
    victim.wait()
    job.start(1).finish()
    survivor.finish()
    assert [commit.members for commit in job.surviving()][5:] == [[0, 1]] * 5
    job.assert_valid()
