"""A mix whose weights change while the job runs."""

from types import SimpleNamespace

from tests.reading import Reading, numbered

ONE_RANK = SimpleNamespace(gather=lambda own: [own])


def test_a_late_start_knows_the_data_of_a_run_that_ended_with_other_weights(tmp_path):
    paths = [tmp_path / "data" / f"{number}.jsonl" for number in range(2)]
    _, second = (numbered(path, [9] * 20, 1000 * (number + 1)) for number, path in enumerate(paths))
    reading = Reading(tmp_path / "run").launch({"training.dataset_mix": [{"path": str(path)} for path in paths]})
    reading.step()
    as_found = reading.streams._config.corpus.signature
    for weights in ([3.0, 1.0], [0.0, 1.0]):
        reading.streams.reweigh(weights, ONE_RANK)
        assert reading.streams.signature() == as_found
    reading.step()
    assert set(reading.tokens(3)) <= second
    reading.streams.close()
