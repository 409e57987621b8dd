import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.harness import DEMO, flags, semi_sync
from titan_elastic.config.errors import BadInput
from titan_elastic.config.load import load_settings
from titan_elastic.config.resolve import resolve
from titan_elastic.protocol.intervals import assign_fragments, next_interval


def settings_with(given):
    return resolve(
        load_settings(["--job.config_file", str(DEMO), "--fault_tolerance.group_size=2", *flags(given)]), 1, print
    )


def names(layers):
    return ["tok_embeddings.weight", *(f"layers.{n}.{w}.weight" for n in range(layers) for w in "ab"), "norm.weight"]


@given(st.integers(1, 30), st.data())
def test_fragments_are_contiguous_none_is_empty_and_no_layer_is_cut(layers, data):
    count = data.draw(st.integers(1, layers + 2))
    found = assign_fragments(names(layers), count, [])
    assert list(found) == names(layers)
    assert list(found.values()) == sorted(found.values())
    assert set(found.values()) == set(range(count))
    assert all(found[f"layers.{n}.a.weight"] == found[f"layers.{n}.b.weight"] for n in range(layers))


@pytest.mark.parametrize(
    ("count", "modules", "message"),
    [
        (14, [], "at most 13"),
        (2, [["tok_embeddings", "layers"], ["layers.1", "norm"]], "layers.1.a.weight twice"),
        (2, [["tok_embeddings", "layers.1"], ["norm"]], "leaves out layers.0, layers.2.*layers.10"),
        (2, [["tok_embeddings", "layers"], ["nrom"]], "'nrom', which this model lacks"),
    ],
)
def test_fragments_must_cover_every_weight_once(count, modules, message):
    with pytest.raises(BadInput, match=message):
        assign_fragments(names(11), count, modules)


def test_sync_intervals_take_the_fragments_in_turn_and_close_with_all():
    settings = settings_with(semi_sync(sync_steps=6, num_fragments=2, fragment_sync_delay=2) | {"training.steps": 10})
    intervals = [tuple(next_interval(step, settings)[:3]) for step in (0, 3, 5, 6, 9)]
    assert intervals == [(3, 1, [0]), (6, 4, [1]), (6, 6, [1]), (9, 7, [0]), (10, 10, [0, 1])]


def test_packed_outer_gradients_have_an_outer_optimizer_of_their_own_unless_one_is_given():
    def outer(**given):
        ft = settings_with(semi_sync(**given)).fault_tolerance
        return ft.outer_lr, ft.outer_momentum

    assert [outer(should_quantize=True), outer(sync_density=0.1)] == [(0.7, 0.9), (1, 0)]
    assert outer(sync_density=0.1, outer_momentum=0.9) == (1, 0.9)


@pytest.mark.parametrize(("replicas", "warns"), [(4, False), (5, True)])
def test_packing_that_sends_more_than_a_dense_sum_gets_a_warning(capsys, replicas, warns):
    settings_with(semi_sync(should_quantize=True, sync_bits=4, group_size=replicas))
    assert ("more bytes than their dense sum" in capsys.readouterr().out) == warns


@pytest.mark.parametrize("given", [{"sync_density": 0.5}, {"should_quantize": True, "sync_bits": 4}])
def test_a_run_whose_replicas_keep_a_rest_closes_with_a_dense_sync_of_all_fragments(given):
    settings = settings_with(semi_sync(num_fragments=2, fragment_update_alpha=0.5, **given) | {"training.steps": 8})
    assert [next_interval(step, settings) for step in (4, 6)] == [(6, 6, [0], 0.5, True), (8, 8, [0, 1], 0.0, False)]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (semi_sync(num_fragments=3), "multiple of the 3 fragments"),
        (semi_sync(num_fragments=2, fragment_sync_delay=2), "below the 2 steps"),
        (semi_sync(num_fragments=4, module_fqns_per_model_fragment=[["a"], ["b"]]), "lists 2 fragments"),
        (semi_sync(fragment_update_alpha=1), "never take the shared model"),
        (semi_sync("local_sgd", num_fragments=2), 'num_fragments is for "diloco"'),
        (semi_sync(sync_bits=2), "needs fault_tolerance.should_quantize = true"),
        (semi_sync(sync_bits=3, should_quantize=True), "must be 2, 4 or 8"),
        (semi_sync(sync_density=0), "sync_density"),
        (semi_sync(sync_density=5), "sync_density"),
        (semi_sync(enable=False), "needs fault_tolerance.enable"),
        (semi_sync(global_batch="fixed"), "global_batch"),
        (semi_sync() | {"ema.decays": [0.9]}, "ema.decays"),
        (semi_sync() | {"dataloader.repeat": False}, "dataloader.repeat"),
    ],
)
def test_combinations_that_cannot_work_are_refused(given, message):
    with pytest.raises(BadInput, match=message):
        settings_with(given)
