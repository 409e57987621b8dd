"""The reduction of an exact step on a GPU, over NCCL and over gloo."""

import itertools

import pytest
import torch

from tests.simulated_gpu import connected
from tests.simulated_gpu.test_reduction import both_backends, equal, values_of
from titan_elastic.methods import gradients
from titan_elastic.methods.exact import OrderedMean

pytestmark = pytest.mark.filterwarnings("ignore:TORCH_NCCL_NONBLOCKING_TIMEOUT")
SHAPES, WEIGHT = ((5, 7), (3,), (16, 4)), 0.3


class Member:
    """Its last parameter gets a gradient only from share 0."""

    def __init__(self, peers, device, counts):
        self.device, self.parameters = device, [torch.zeros(s, device=device, requires_grad=True) for s in SHAPES]
        self.mean = OrderedMean(peers, self.parameters)
        ends = itertools.pairwise(itertools.accumulate(counts, initial=0))
        self.mean.shares = tuple(range(*each) for each in ends)
        self.own, self.total = self.mean.shares[device.index], sum(counts)

    def step(self):
        self.mean.forget(self.total)
        for share in self.own:
            for parameter in self.parameters:
                parameter.grad = None
            self.mean.begin(WEIGHT, 1, overlap=len(self.own) == 1)
            pairs = list(zip(self.parameters, values_of(share, SHAPES), strict=True))[: 2 if share else 3]
            sum((parameter * value.to(self.device)).sum() for parameter, value in pairs).backward()
            if len(self.own) > 1:
                self.mean.keep(share, WEIGHT)
        self.mean.send(WEIGHT)
        self.mean.finish()
        self.mean.hand_over(WEIGHT, 1.0, (), alone=False, in_place=False)
        return [parameter.grad.cpu() for parameter in self.parameters]


def sum_of(shares):
    if len(shares) == 1:
        return [value * WEIGHT * (not shares[0] or n < 2) for n, value in enumerate(values_of(shares[0], SHAPES))]
    half = 1 << (len(shares) - 1).bit_length() - 1
    return [left + right for left, right in zip(sum_of(shares[:half]), sum_of(shares[half:]), strict=True)]


@both_backends
@pytest.mark.parametrize("counts", [(1, 1), (1, 1, 1), (3, 1, 3), (2, 0, 5)], ids=str)
def test_the_sum_has_the_bits_of_the_fixed_order_whoever_has_which_shares(gpu, monkeypatch, backend, counts):
    monkeypatch.setattr(gradients, "bucket_elements", lambda _: 50)  # The last has fewer values than there are members.
    with connected(gpu, len(counts), backend) as members:
        each = members.run(lambda peers, device: Member(peers, device, counts))
        for _ in range(2):  # In the second step, buckets leave during the backward pass.
            for result in members.run(lambda _, device: each[device.index].step()):
                assert equal(result, sum_of(range(sum(counts))))
