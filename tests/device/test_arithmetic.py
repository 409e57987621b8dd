"""What members on unlike devices must compute to the same bits. The expected values are a CPU's."""

import json
import os

import pytest
import torch

from tests.conftest import CALLERS_DEVICES
from tests.device.conftest import gpu_name
from tests.harness import FORKS, PATIENCE
from titan_elastic.methods.quantized import pack, sum_in_order, unpack
from titan_elastic.runtime.state import all_finite, digest_of, xxh3_of

EXPECTED = {
    "digest": "e1ee78a493e3c7c7",
    "digest through the device": "e1ee78a493e3c7c7",
    "8 bits": "6a74a5f24a747967",
    "their sum": "d41d8fd43efcfc11",
    "finite": [True, False],
}


def values(count):
    """Numbers of many sizes, from integers, so that they are the same under every release of torch."""
    numbers = torch.arange(count)
    return (numbers * 2654435761 % 1000003 - 500001).float() / (1 << numbers // 256 % 20).float()


def results_on(device):
    flat = values(5 * 1024 * 1024)
    state = {"large": flat, "odd": flat[:1001].bfloat16(), "strided": flat[:64].view(8, 8).T, "one": torch.tensor(3)}
    on_device = {name: tensor.to(device) for name, tensor in state.items()}
    packed = pack(on_device["large"].view(20, -1, 256))
    spoiled = on_device["large"].clone().index_fill_(0, torch.tensor([12345], device=device), torch.nan)
    return {
        "digest": digest_of(on_device.items()),
        "digest through the device": digest_of(state.items(), device=device),
        "8 bits": xxh3_of([("", packed)]),
        "their sum": xxh3_of([("", sum_in_order(unpack(packed).unbind()))]),
        "finite": [all_finite(on_device.values()), all_finite([spoiled])],
    }


def write_results(path, environ):
    os.environ.update(environ)
    device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
    path.write_text(json.dumps([device.type, results_on(device)]))


def test_digests_and_quantising_equal_those_of_a_cpu(tmp_path):
    (process := FORKS.Process(target=write_results, args=(tmp_path / "results", CALLERS_DEVICES))).start()
    process.join(PATIENCE)
    assert json.loads((tmp_path / "results").read_text()) == ["cuda" if gpu_name() else "cpu", EXPECTED]


def test_8_bits_are_within_half_a_step_of_the_value():
    blocks = torch.randn(8, 256, generator=torch.Generator().manual_seed(0))
    error, largest = (unpack(pack(blocks)) - blocks).abs().max().item(), blocks.abs().max().item()
    assert error == pytest.approx(largest / 254, rel=0.05)
