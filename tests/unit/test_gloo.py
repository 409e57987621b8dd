"""Real gloo groups, on either side of the size from which small sums go by way of the first member."""

from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import AllgatherOptions, AllreduceOptions

from titan_elastic.runtime.gloo import GlooGroup


@pytest.mark.parametrize("size", [3, 6])
def test_small_and_large_collectives_side_by_side_give_every_member_the_same_bits(size):
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    values = torch.randn(size, 1 << 15, generator=torch.Generator().manual_seed(0))

    def member(position):
        group = GlooGroup("127.0.0.1", 30, torch.device("cpu"))
        group.connect(f"127.0.0.1:{store.port}", 7, position, size)
        large, small, rows = values[position].clone(), values[position, :9].clone(), torch.empty(size, 4)
        calls = [("allreduce", [small], AllreduceOptions()), ("allreduce", [large], AllreduceOptions())]
        calls.append(("allgather", [list(rows)], [values[position, :4]], AllgatherOptions()))
        for *_, options in calls:
            options.timeout = timedelta(seconds=30)
        for end in reversed([group.begin(*call) for call in calls]):
            end()
        return large, small, rows, group

    with ThreadPoolExecutor(size) as pool:
        results = list(pool.map(member, range(size)))
    for large, small, rows, group in results:
        assert torch.equal(large, results[0][0]) and torch.equal(small, results[0][1])
        assert torch.equal(rows, values[:, :4]) and not group.is_busy
    torch.testing.assert_close(results[0][0], values.sum(0))
    torch.testing.assert_close(results[0][1], values[:, :9].sum(0))
