"""How the benchmarks' results are stored, and how they become the figures of the docs. No benchmark runs here."""

import sys
from types import SimpleNamespace

import pytest

from benchmarks import __main__ as runner
from benchmarks import kept, measure, pages, recovery, report, results
from benchmarks.catalog import BENCHMARKS
from benchmarks.formats import Format

MACHINE = {"processor": "Z80", "cores": 2, "memory_gib": 24}
STORED = {"link": {"machine": MACHINE, "measurements": {"ours": [0.6, 0.62, 0.64], "where": "here"}}}


def test_the_docs_have_the_figures_of_the_stored_results():
    stored = results.load_all()
    assert stored.keys() <= BENCHMARKS.keys()
    for page in pages.all_pages():
        filled, mistakes = pages.fill(page.read_text(), stored)
        assert mistakes == [], page
        assert filled == page.read_text(), "run `python -m benchmarks --write`"


def test_every_benchmark_has_a_function_and_is_named_in_the_docs():
    page = (results.ROOT / "docs" / "performance.md").read_text()
    for name, place in BENCHMARKS.items():
        module, function = place.split(".")
        assert f"def {function}(scratch" in (results.ROOT / "benchmarks" / f"{module}.py").read_text()
        assert f"`{name}`" in page


@pytest.mark.parametrize(
    ("form", "measurement", "figure"),
    [
        ("0.00s", [3, 1, 1.234], "1.23 s"),
        ("0.0ms range", [0.001, 0.005, 0.002], "2.0 ms (1.0 to 5.0)"),
        ("0MB range", [11_785e6], "11,785 MB"),
        ("0.00GiB", 3 << 29, "1.50 GiB"),
        ("+0.0% mean-range", [-0.01, 0.01, 0.06], "+2.0% (-1.0 to +6.0)"),
        ("0.0", -0.01, "0.0"),
        ("0.00 interval", [1, 4], "2.00 (95% interval 0.51 to 7.78)"),
        ("0.0s span", [4.6, 4.2, 4.3], "4.2 to 4.6 s"),
        ("0 max", [0, 2, 0], "2"),
        ("1/N mean", [0.001, 0.003], "1/500"),
        ("0.0e0", 3.21e-7, "3.2e-7"),
        ("count", [1, None, 3], "3"),
        ("tally", [1, 0, 1], "2 of 3"),
        ("", "the CPU", "the CPU"),
        ("0s range", [1, None, 3], "2 s (1 to 3), with no result in 1 of 3 runs"),
        ("0s range", [None, None], "no result"),
        ("0s else Did not go on", None, "Did not go on"),
    ],
)
def test_a_format_writes_its_figure(form, measurement, figure):
    assert Format.parse(form).write(measurement) == figure


def test_only_the_figures_of_benchmarks_with_a_result_change():
    text = (
        "| <!--link.ours 0.00s-->{}<!----> | <!--kills.any 0s-->7 s<!----> | on <!--machine-->{}<!----> |\n"
        "<!-- A comment. -->\n```\n<!--link.ours 0s-->an example<!---->\n```\n"
    )
    assert pages.fill(text.format("", "any"), STORED) == (text.format("0.62 s", "2 cores (Z80) and 24 GiB"), [])
    assert pages.fill(text, {}) == (text, [])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("a <!--lnk.ours 0s-->1<!---->", "no benchmark 'lnk'. Did you mean 'link'?"),
        ("a <!--link.our 0s-->1<!---->", "no measurement 'our'. Did you mean 'ours'?"),
        ("a <!--kills.any 0h-->1<!---->", "no format '0h'"),
        ("a <!--kills.any 0s mode-->1<!---->", "no format '0s mode'"),
        ("a <!--link.ours-->1<!---->", "needs a format"),
        ("a <!--link.where 0s-->1<!---->", "takes no format"),
        ("a <!--link.ours 0s-->1 and <!--link.where-->here<!---->", "must end in <!---->"),
        ("a 1<!---->", "no marker began"),
        ("<!--link.ours 0s-->1<!---->", "begins a line"),
        ("  - <!--link.ours 0s-->1<!---->", "begins a line"),
    ],
)
def test_a_wrong_marker_is_reported_with_its_line_and_keeps_its_text(line, message):
    filled, (mistake,) = pages.fill(f"Title\n{line}\n", STORED)
    assert filled == f"Title\n{line}\n"
    assert mistake.startswith("2: ") and message in mistake


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A project of one source file and one page, whose benchmarks are `functions`, and run in this process."""
    functions, source, page = SimpleNamespace(), tmp_path / "titan_elastic" / "a.py", tmp_path / "README.md"
    source.parent.mkdir()
    source.write_text("first")
    page.write_text("It takes <!--link.ours 0.0s-->long<!---->.")
    monkeypatch.setattr(results, "ROOT", tmp_path)
    monkeypatch.setattr(results, "FOLDER", tmp_path / "results")
    monkeypatch.setitem(sys.modules, "benchmarks.made_up", functions)
    for name in ("link", "kills", "cut"):
        monkeypatch.setitem(BENCHMARKS, name, f"made_up.{name}")

    def measure_here(name):
        (reason := tmp_path / "reason").write_text("")
        return measure.main(name, reason), reason.read_text()

    monkeypatch.setattr(runner, "measure_apart", measure_here)
    functions.link = lambda scratch: {"ours": (1.234567, 2, 3)}
    return SimpleNamespace(functions=functions, source=source, page=page)


def test_a_benchmark_that_fails_or_cannot_run_does_not_stop_the_next(project, capsys):
    project.functions.kills = lambda scratch: 1 / 0
    project.functions.cut = lambda scratch: pytest.skip("it needs root")
    assert runner.main(["kills", "cut", "link"]) == measure.FAILED
    assert capsys.readouterr().out.splitlines()[-2:] == [
        "kills failed: ZeroDivisionError: division by zero",
        "cut could not run: it needs root",
    ]
    assert list(results.load_all()) == ["link"]
    assert "-->2.0 s<" in project.page.read_text()
    assert runner.main(["cut"]) == measure.COULD_NOT_RUN


def test_a_mistake_in_a_page_loses_no_run(project, capsys):
    project.page.write_text("It takes <!--link.theirs 0s-->long<!---->.")
    assert runner.main(["link"]) == measure.FAILED
    assert capsys.readouterr().out.splitlines()[-1].startswith("README.md:1: ")
    assert results.load_all()["link"]["measurements"] == {"ours": [1.235, 2, 3]}


def test_a_result_is_stale_once_the_source_changes_even_during_its_run(project, capsys):
    def output(option):
        assert runner.main([option, "link"]) == 0
        return capsys.readouterr().out

    assert "missing" in output("--list")
    assert "== link" in output("--stale")
    assert "current" in output("--list")
    assert output("--stale") == ""
    project.source.write_text("second")
    assert "stale" in output("--list")
    project.functions.link = lambda scratch: {"ours": project.source.write_text("third")}
    assert "== link" in output("--stale")
    project.source.write_text("second")
    assert "stale" in output("--list")


def test_a_kept_run_of_other_source_is_not_used(project, tmp_path, monkeypatch):
    def run(source, result):
        project.source.write_text(source)
        monkeypatch.setattr(kept, "_SOURCE", results.source_digest())
        return kept.kept_or_measured({"seed": 1}, lambda: result)

    monkeypatch.setenv("BENCH_RESULTS", str(tmp_path / "kept"))
    assert [run("first", 1), run("first", 2), run("second", 3)] == [1, 1, 3]


@pytest.mark.parametrize(
    ("at", "costs"),
    [(0.5, [0.5, 2.5]), (1.5, [None, None]), (3.5, [0.5, None]), (4.5, [None, None])],
    ids=["whole group", "short group", "never back", "after the last step"],
)
def test_a_fault_has_only_the_costs_that_the_run_shows(at, costs):
    run = [SimpleNamespace(time=time, members=each) for time, each in enumerate([[0, 1], [0], [0], [0, 1], [0]])]
    assert list(recovery.costs_of({"time": at, "replica": 1}, run, replicas=2).values()) == costs


def test_the_peak_memory_of_a_command_is_its_own():
    assert report.peak_bytes(["true"]) < 20e6
    assert 50e6 < report.peak_bytes([sys.executable, "-S", "-c", "b'x' * 50_000_000"]) < 70e6
