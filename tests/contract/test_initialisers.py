"""Initialisers that were put off give the bits that TorchTitan gives at once, or else are not put off."""

import contextlib
import importlib
from types import SimpleNamespace

import pytest
import torch

import titan_elastic.titan  # noqa: F401  The CPU adapter comes before TorchTitan.
from titan_elastic.titan.initialisers import Initialisers


def built(family, change=lambda model: None, *, put_off):
    from torchtitan.config.parallelism import ParallelismConfig

    build = importlib.import_module(f"torchtitan.models.{family}").build_model_config
    config = build("debugmodel", parallelism=ParallelismConfig(), attn_backend="varlen", seq_len=64)
    config.layers = config.layers[:2]
    with torch.device("meta"):
        model = config.build()
    change(model.to_empty(device="cpu"))
    context = SimpleNamespace(activate_spmd=contextlib.nullcontext)
    initialisers = Initialisers(SimpleNamespace(device=torch.device("cpu"), parallelism_context=context))
    torch.manual_seed(1)
    with initialisers.collecting() if put_off else contextlib.nullcontext(), torch.no_grad():
        model.init_weights(buffer_device=None)
    return model, initialisers


def bits(model):
    return {"generator": torch.get_rng_state(), **dict(model.named_parameters()), **dict(model.named_buffers())}


@pytest.mark.parametrize("family", ["llama3", "qwen3", "deepseek_v3"])
def test_the_weights_are_zero_and_the_buffers_ready_until_the_initialisers_run(family):
    expected = bits(built(family, put_off=False)[0])
    model, initialisers = built(family, put_off=True)
    assert initialisers.pending and not any(parameter.any() for parameter in model.parameters())
    assert all(torch.equal(buffer, expected[name]) for name, buffer in model.named_buffers())
    assert initialisers.write_only_to(model.state_dict().values())
    assert not initialisers.write_only_to(model.layers.state_dict().values())

    torch.rand(3)
    initialisers.run()
    torch.testing.assert_close(bits(model), expected, rtol=0, atol=0)


def with_a_random_buffer(model):
    norm = model.layers["0"].ffn_norm
    norm._init_self_buffers = lambda buffer_device: norm.register_buffer("seed", torch.rand(()), persistent=False)


def with_scaled_weights(model):
    class Scaled(type(model.norm)):
        def init_states(self, **arguments):
            super().init_states(**arguments)
            self.weight.mul_(0.5)

    model.norm.__class__ = Scaled


def with_torchs_own_reset(model):
    model.lm_head._param_init = None


@pytest.mark.parametrize("change", [with_a_random_buffer, with_scaled_weights, with_torchs_own_reset])
def test_a_model_whose_initialisers_cannot_wait_is_initialised_at_once(change):
    expected = bits(built("llama3", change, put_off=False)[0])
    model, initialisers = built("llama3", change, put_off=True)
    assert not initialisers.pending
    torch.testing.assert_close(bits(model), expected, rtol=0, atol=0)
