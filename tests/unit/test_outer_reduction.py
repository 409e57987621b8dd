from types import SimpleNamespace

import pytest
import torch

from tests.threaded_members import Echo, among_threads, exchange
from titan_elastic.config.schema import FaultTolerance, Settings
from titan_elastic.job.stops import Stops
from titan_elastic.methods import flat, semisync
from titan_elastic.methods.committed import CommittedState
from titan_elastic.methods.flat import Flat
from titan_elastic.methods.outer import Mean
from titan_elastic.methods.quantized import QuantizedSum, sum_in_order
from titan_elastic.protocol.intervals import Interval
from titan_elastic.runtime.peers import PeerFailure

CPU = torch.device("cpu")
WHOLE = Interval(1, 1, [0], 0.0)


def new_reduction(peers, **given):
    settings = Settings(fault_tolerance=FaultTolerance(**given))
    stops = Stops(settings.resilience, SimpleNamespace(received=None), started=0.0)
    stops.allow(60)
    return semisync.OuterReduction(peers, SimpleNamespace(settings=settings, stops=stops), CPU), stops


def new_state(live, **given):
    fragments = {name: 0 for name in live if not name.startswith("optimizer")}
    return CommittedState(FaultTolerance(**{"semi_sync_method": "diloco"} | given), live, fragments, (), CPU)


def step_alone(state, live):
    state.outer_step(WHOLE, Mean(state.outer_gradient(WHOLE, live).values), live)


def test_the_time_limit_ends_a_reduction(monkeypatch):
    monkeypatch.setattr(semisync, "_PARTING_SECONDS", -1.0)
    reduction, stops = new_reduction(Echo(CPU))
    reduction.send(Flat(4, CPU), overlap=False)
    exchange(reduction)
    reduction.reduce()
    reduction.accept(alone=False)
    assert reduction.take_mean().weight == 2
    stops.allow(0)
    reduction.send(Flat(4, CPU), overlap=False)
    with pytest.raises(PeerFailure, match="stopping"):
        reduction.reduce()


def test_a_collective_that_failed_can_write_to_neither_the_gradient_nor_the_next_attempt():
    given = []

    def add_up(bucket):
        given.append(bucket.mul_(2))
        if len(given) == 1:
            raise PeerFailure("cut")

    reduction, _ = new_reduction(peers := Echo(CPU))
    peers.add_up = add_up
    (gradient := Flat(4, CPU)).blocks[0].fill_(1)
    reduction.send(gradient, overlap=False)
    with pytest.raises(PeerFailure):
        reduction.reduce()
    reduction.reduce()
    given[0].fill_(torch.nan)
    reduction.accept(alone=False)
    assert reduction.take_mean().total.blocks[0].tolist() == [2] * 4


@pytest.mark.parametrize(("members", "size"), [(2, 1), (3, 1000), (5, 4096)])
def test_a_quantised_sum_is_alike_everywhere_and_its_errors_are_all_accounted_for(members, size):
    values = torch.randn(members, size, generator=torch.Generator().manual_seed(0))
    values[:, 256:512] = 0
    results = among_threads(members, lambda peers: QuantizedSum(peers, CPU, size).add_up(values[peers.position]))
    assert all(torch.equal(total, results[0][0]) for total, _ in results)
    torch.testing.assert_close(results[0][0] + sum(error for _, error in results), values.sum(0))


@pytest.mark.parametrize("members", [1, 2, 5, 16, 17, 40, 256])
def test_the_members_slices_are_added_in_the_order_of_release_1(members):
    rows = torch.randn(members, 3, 256, generator=torch.Generator().manual_seed(0))
    assert torch.equal(rows.sum(dim=0), sum_in_order(rows.unbind()))


def test_error_feedback_delivers_what_is_too_small_for_8_bits():
    drift = torch.tensor([1.0, 0.001])

    def member(peers):
        live, (reduction, _) = {"w": torch.zeros(2)}, new_reduction(peers, should_quantize=True)
        state = new_state(live, semi_sync_method="local_sgd", should_quantize=True)
        for _ in range(100):
            live["w"] += drift
            reduction.send(state.outer_gradient(WHOLE, live).values, overlap=False)
            exchange(reduction)
            reduction.reduce()
            reduction.accept(alone=False)
            state.outer_step(WHOLE, reduction.take_mean(), live)
        return state.shared["w"]

    torch.testing.assert_close(among_threads(2, member)[0], 100 * drift, rtol=0, atol=0.01)


def test_the_pieces_of_the_blocks_cover_each_tensor_once(monkeypatch):
    monkeypatch.setattr(flat, "BUCKET_ELEMENTS", 8)
    monkeypatch.setattr(flat, "host_buffer", lambda elements, dtype, device: torch.empty(elements, dtype=dtype))
    sizes = {"empty": 0, "a": 3, "b": 5, "also empty": 0, "long": 17, "c": 1}
    values, found = Flat(26, torch.device("cuda")), []
    for block, pieces in zip(values.blocks, values.pieces(sizes), strict=True):
        assert [at for piece in pieces for at in range(26)[piece.in_block]] == list(range(len(block)))
        found += [(piece.name, at) for piece in pieces for at in range(26)[piece.in_tensor]]
    assert found == [(name, at) for name, size in sizes.items() for at in range(size)]


def test_weights_of_any_shape_and_strides_take_the_outer_step():
    live = {"turned": torch.zeros(2, 3).T, "scalar": torch.zeros(()), "empty": torch.zeros(0, 4)}
    live |= {"tied": live["turned"], "count": torch.zeros(1, dtype=torch.int64)}
    state, moved = new_state(live, outer_lr=0.5, outer_momentum=0), torch.arange(6.0).view(3, 2)
    live["turned"] += moved
    live["scalar"] += 2
    live["count"] += 1
    step_alone(state, live)
    for tensors in (live, state.own(), state.shared):
        assert torch.equal(tensors["tied"], moved / 2) and tensors["scalar"] == 1
    assert (state.own()["count"], state.shared["count"]) == (1, 0)


def test_a_save_keeps_the_state_that_it_began_with_and_shares_its_copy_only_with_saves_of_that_state():
    live = {"w": torch.zeros(1 << 20), "optimizer.m": torch.zeros(2)}
    state = new_state(live)
    first = {name: state.frozen(tensor) for name, tensor in state.own().items()}
    assert state.frozen(state.shared["w"]) is first["w"]
    torch._foreach_add_(list(live.values()), 1.0)
    step_alone(state, live)
    for name, tensor in state.own().items():
        assert not first[name].any() and torch.equal(state.frozen(tensor), live[name])


def test_own_weights_that_were_stored_under_other_settings_are_loaded_beside_the_shared_ones():
    live = {"w": torch.zeros(2), "optimizer.m": torch.zeros(2)}
    state = new_state(live, semi_sync_method="local_sgd")
    assert list(state.own_to_load(weights_differ=False)) == ["optimizer.m"]
    state.own_to_load(weights_differ=True)["w"].fill_(3)
    state.rewind(live)
    assert (live["w"].tolist(), state.shared["w"].tolist()) == ([3, 3], [0, 0])
    live["w"] += 1
    step_alone(state, live)
    state.rewind(live)
    assert live["w"].tolist() == state.shared["w"].tolist() == [4, 4]
