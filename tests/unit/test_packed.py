"""Sparse and low-bit outer gradients: the codec, the rest, and how long the guards take an outer gradient to be."""

import functools
import math

import pytest
import torch

from tests.harness import ROOT
from tests.threaded_members import Echo, among_threads, exchange
from tests.unit.test_outer_reduction import CPU, new_reduction, new_state
from titan_elastic.config.schema import CHUNK, FaultTolerance
from titan_elastic.methods import committed, packed
from titan_elastic.methods.codec import Codec
from titan_elastic.methods.committed import CommittedState
from titan_elastic.methods.inner import Inner
from titan_elastic.methods.outer import Sharding
from titan_elastic.protocol.intervals import Interval

PACKED, DENSE = Interval(1, 1, [0], 0.0, packed=True), Interval(1, 1, [0], 0.0)
TWO_BITS = {"semi_sync_method": "local_sgd", "sync_density": 1 / 16, "should_quantize": True, "sync_bits": 2}


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def received(codec, chunks):
    rows = codec.pack(chunks)
    assert (rows.shape, rows.dtype) == ((len(chunks), codec.row_bytes), torch.uint8)
    return codec.add_to(torch.zeros_like(chunks), rows)


@pytest.mark.parametrize("kept", [1, 2, 3, 41, 128, 1000, 2048, 2049, 3000])
@pytest.mark.parametrize("count", [1, 4])
def test_the_largest_values_arrive_whole_wherever_they_lie(kept, count):
    rising = torch.arange(1.0, CHUNK + 1)
    chunks = torch.stack([noise(CHUNK), rising, -rising.flip(0), (rising - CHUNK / 2 - 0.25).abs()])[:count]
    least = chunks.abs().sort(descending=True).values[:, kept - 1 : kept]
    assert torch.equal(received(Codec(kept, 32), chunks), chunks * (chunks.abs() >= least))


@pytest.mark.parametrize("share", [4, 16, 64])
def test_a_row_has_its_documented_size(share):
    sizes = " | ".join(str(Codec(CHUNK // share, bits).row_bytes) for bits in (2, 4, 8, 32))
    assert f"| 1/{share} | {sizes} |" in (ROOT / "docs/semi-sync.md").read_text()


def test_a_row_is_never_longer_than_a_dense_one():
    assert Codec(CHUNK // 2, 2).row_bytes == Codec(CHUNK, 2).row_bytes == 4 + CHUNK // 4


@pytest.mark.parametrize(("bits", "most"), [(2, 0.36), (4, 0.14), (8, 0.01)])
def test_the_levels_are_nearly_the_best_for_normal_values(bits, most):
    """Evenly spaced levels can do no better than 0.345 with 2 bits, and 0.107 with 4."""
    chunks = noise(8, CHUNK)
    assert (received(Codec(CHUNK, bits), chunks) - chunks).norm() < most * chunks.norm()


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("kept", [1, 64, CHUNK])
def test_what_is_left_of_a_chunk_is_shorter_than_the_chunk(kept, bits):
    lone = torch.zeros(CHUNK).index_fill_(0, torch.tensor([7]), -3.0)
    chunks = torch.stack([noise(CHUNK) ** 7, noise(CHUNK) * 1e-12, torch.ones(CHUNK), lone, lone * 1e6 + noise(CHUNK)])
    left = chunks - received(Codec(kept, bits), chunks)
    assert (left.double().norm(dim=1) < chunks.double().norm(dim=1)).all()
    assert not received(Codec(kept, bits), torch.zeros(1, CHUNK)).any()


def sync(state, reduction, live, interval, weight=1.0):
    reduction.send(state.outer_gradient(interval, live, weight).values, overlap=False)
    exchange(reduction, weight)
    reduction.reduce()
    reduction.accept(alone=False)
    state.outer_step(interval, reduction.take_mean(), live)


@pytest.mark.parametrize("weights", [(1.0, 1.0, 1.0), (1.0, 0.25, 0.5)])
def test_the_rests_lose_nothing_and_the_last_sync_delivers_them(monkeypatch, weights):
    monkeypatch.setattr(packed, "GATHERED_BYTES", 2000)
    moves = noise(3, 6, 3 * CHUNK + 5)

    def member(peers):
        live, (reduction, _) = {"w": torch.zeros(3 * CHUNK + 5)}, new_reduction(peers, **TWO_BITS)
        state, shared = new_state(live, **TWO_BITS), []
        for number, move in enumerate(moves[peers.position]):
            live["w"] += move
            sync(state, reduction, live, PACKED if number < 5 else DENSE, weights[peers.position])
            shared.append(state.shared["w"].clone())
        assert torch.equal(live["w"], shared[-1])
        return torch.stack(shared)

    first, *others = among_threads(3, member)
    assert all(torch.equal(first, each) for each in others)
    assert first[0].count_nonzero() <= 3 * (3 * 256 + 5)
    expected = torch.tensor(weights) @ moves.sum(1) / sum(weights)
    torch.testing.assert_close(first[-1], expected, rtol=0, atol=0.06)  # The last sync has 8 bits.


def test_the_last_sync_goes_in_collectives_that_are_no_larger_than_those_before_it():
    live, sizes, peers = {"w": torch.zeros(300 * CHUNK)}, [], Echo(CPU)
    state, (reduction, _) = new_state(live, **TWO_BITS), new_reduction(peers, **TWO_BITS)
    peers.gather = lambda tensor: sizes.append(tensor.nbytes) or [tensor, tensor]
    peers.deal_out = lambda tensor: sizes.append(tensor.nbytes) or tensor
    sync(state, reduction, live, PACKED)
    sync(state, reduction, live, DENSE)
    assert max(sizes) == sizes[0] < sum(sizes) / 10


def test_the_last_sync_is_cut_as_a_large_packed_one_is_and_alike_for_a_passenger(monkeypatch):
    monkeypatch.setattr(committed, "GATHERED_BYTES", 8 << 16)
    live = {"w": torch.zeros(900 * CHUNK)}
    state = new_state(live, **TWO_BITS | {"should_quantize": False})
    assert state.outer_gradient(DENSE, live).values.at_once == state.empty_gradient(DENSE).at_once == 1 << 16


def test_a_passenger_adds_nothing_and_gets_the_members_bits():
    def member(peers):
        live, (reduction, _) = {"w": torch.zeros(100)}, new_reduction(peers, **TWO_BITS)
        state = new_state(live, **TWO_BITS | {"should_quantize": False})
        if peers.position:
            live["w"] += 1
            sync(state, reduction, live, PACKED)
        else:
            reduction.send(state.empty_gradient(PACKED), overlap=False)
            exchange(reduction, 0.0)
            reduction.reduce()
            reduction.accept(alone=False)
            state.follow(PACKED, reduction.take_mean())
        return state.shared["w"].tolist()

    assert among_threads(2, member) == [[1.0] * 100] * 2


def test_weights_that_are_not_trained_are_not_sent_and_never_move():
    def member(peers):
        live, (reduction, _) = {"frozen": noise(CHUNK + 9), "w": torch.zeros(3)}, new_reduction(peers, **TWO_BITS)
        state = CommittedState(FaultTolerance(**TWO_BITS), live, dict.fromkeys(live, 0), (), CPU, {"frozen"})
        live["w"] += noise(3)
        assert state.outer_gradient(PACKED, live).values.rows.shape == (1, 260)
        for interval in (PACKED, DENSE):
            sync(state, reduction, live, interval)
        return state.shared["frozen"], live["frozen"]

    assert all(torch.equal(each, noise(CHUNK + 9)) for each in among_threads(2, member)[0])


@pytest.mark.parametrize(
    ("settings", "intervals"),
    [(TWO_BITS, (PACKED, PACKED, DENSE)), ({"semi_sync_method": "local_sgd", "should_quantize": True}, (DENSE,) * 3)],
    ids=["packed", "8 bits"],
)
def test_ranks_that_hold_the_same_weight_or_buffer_keep_it_alike_whatever_their_shards_do(settings, intervals):
    shardings = {"before": Sharding("tp", 3000), "norm": Sharding("", 64), "after": Sharding("tp", 2000)}
    shardings |= dict.fromkeys(buffers := ("bias", "constant"), Sharding("", 8))

    def rank(number, peers):
        live = {name: torch.zeros(each.longest) for name, each in shardings.items()}
        live |= {"before": torch.zeros((3000, 1000)[number]), "constant": torch.ones(8)}
        state = CommittedState(FaultTolerance(**settings), live, dict.fromkeys(live, 0), buffers, CPU, (), shardings)
        reduction, _ = new_reduction(peers, **settings)
        for interval in intervals:
            for name in ("before", "norm", "after", "bias"):
                live[name] += noise(len(live[name]), seed=peers.position + 2 * number * bool(shardings[name].kind))
            sync(state, reduction, live, interval)
        return {name: state.shared[name].tolist() for name in ("norm", *buffers)}

    first, second = (among_threads(2, functools.partial(rank, number))[0] for number in (0, 1))
    assert first == second
    assert any(first["norm"]) and first["constant"] == [1] * 8


def test_the_error_of_8_bits_does_not_count_in_the_length_of_a_member_with_a_small_weight():
    live = {"w": torch.zeros(4)}
    state = new_state(live, should_quantize=True)
    state.errors["w"].fill_(1)
    live["w"] -= 2
    gradient = state.outer_gradient(DENSE, live, 0.25)
    assert (gradient.squares, gradient.values.blocks[0].tolist()) == (16, [1.5] * 4)


@pytest.mark.parametrize("agreement", [0.0, 0.5], ids=["random steps", "steps that agree"])
@pytest.mark.parametrize("density", [1 / 8, 1 / 256])
def test_a_rest_that_builds_up_trips_no_guard_and_hides_no_outlier(density, agreement):
    """The guards' limit is five times the largest length that they have lately seen."""
    codec, inner, rest, lengths = Codec(round(density * CHUNK), 2), Inner(), torch.zeros(1, CHUNK), []

    def measure(gradient):
        left = gradient - received(codec, gradient)
        return inner.measure([0], CHUNK, float(gradient.square().sum()), float(left.square().sum())), left

    for number in range(200):
        inner.count(1, 0.1, 1)
        move = 0.1 * (agreement * noise(1, CHUNK) + math.sqrt(1 - agreement**2) * noise(1, CHUNK, seed=1 + number))
        outlier = measure(rest + 300 * move)[0]
        sent, rest = measure(rest + move)
        inner.count_sync(PACKED, sent)
        assert not lengths or (sent.length < 2 * lengths[-1] and outlier.length > 5 * max(lengths[-20:]))
        lengths.append(sent.length)
    assert rest.norm() > move.norm()
    assert lengths[0] < 1.2 * lengths[-1], "a replica that has just healed has the first length"
