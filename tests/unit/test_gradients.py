import pytest
import torch

from titan_elastic.methods.gradients import GradientMean, bucket_elements
from titan_elastic.runtime.peers import DEADLINE_BYTES, Work


class Queue:
    """In place of the peers: it notes what is under way."""

    device, connected = torch.device("cpu"), True

    def __init__(self):
        self.under_way = []

    def begin_adding(self, tensor):
        self.under_way.append(Work(object(), tensor.nbytes))
        return self.under_way[-1]

    def finish(self, *works):
        assert list(works) == self.under_way[: len(works)]
        del self.under_way[: len(works)]


def test_the_members_notes_queue_behind_no_more_than_their_deadline_covers():
    peers = Queue()
    mean = GradientMean(peers, [torch.nn.Parameter(torch.empty(3 * DEADLINE_BYTES // 4 + 5))])
    mean.send(1.0)
    assert 0 < sum(work.nbytes for work in peers.under_way) <= DEADLINE_BYTES
    mean.finish()
    assert not peers.under_way


@pytest.mark.parametrize(
    ("elements", "buckets"), [(1000, 1), (3_000_000, 8), (135_000_000, 9), (1_003_782_656, 60), (70_553_706_496, 60)]
)
def test_gradients_are_cut_into_few_buckets(elements, buckets):
    assert -(-elements // bucket_elements(elements)) == buckets
