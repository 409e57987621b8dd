"""A follower takes TorchTitan's optimizer step in two parts, and must get the bits of those that take it whole."""

from types import SimpleNamespace

import pytest
import torch

import titan_elastic.titan  # noqa: F401  The CPU adapter comes before TorchTitan.
from titan_elastic.titan import upstream

STEPS = range(1, 6)


def new_optim(max_norm, averages):
    """Has a warm-up, a hook on the optimizer, and averages that move at every other step."""
    from torchtitan.components.optim import EMA, AdamW, Optim

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 6), torch.nn.Linear(6, 2))
    ema = EMA.Config(decays=[0.5], half_life_fractions=[0.5], update_every_n_steps=2)
    config = Optim.Config(max_norm=max_norm, ema=ema if averages else None)
    config.optimizer.optimizers, config.lr_scheduler.warmup_steps = [AdamW.Config(pattern=".*", lr=0.1)], 3
    context = SimpleNamespace(pp_enabled=False, get_optional_mesh=lambda _: None)
    optim = config.build(model_parts=[model], parallelism_context=context, training_steps=8, pp_has_last_stage=True)

    def move_bias(*_):
        model[0].bias.detach().add_(1)

    optim.optimizers.register_step_pre_hook(move_bias)
    return optim


def draw_gradients(optim, step):
    generator = torch.Generator().manual_seed(step)
    for parameter in optim.parameters:
        parameter.grad = torch.randn(parameter.shape, generator=generator)


def bits(optim):
    kept = [each.state_dict() for each in (optim.optimizers, optim.ema) if each is not None]
    tensors = [{name: value for name, value in state.items() if name.startswith("state.")} for state in kept]
    assert all(tensors)
    rates = [group["lr"] for optimizer in optim.optimizers for group in optimizer.param_groups]
    return [optim.parameters, [parameter.grad for parameter in optim.parameters], tensors, rates]


@pytest.mark.parametrize(("max_norm", "averages"), [(0.1, True), (100.0, False)], ids=["clipped", "not clipped"])
def test_clipping_and_then_stepping_the_optimizers_is_torchtitans_step(max_norm, averages):
    theirs, ours = new_optim(max_norm, averages), new_optim(max_norm, averages)
    for step in STEPS:
        draw_gradients(theirs, step)
        norm = theirs.step(torch.tensor(1.0), current_step=step)
        assert 0.1 < norm < 100
        draw_gradients(ours, step)
        upstream.clip_gradients(ours)
        upstream.step_optimizers(ours, step)
        torch.testing.assert_close(bits(ours), bits(theirs), rtol=0, atol=0)


def test_gradients_that_are_clipped_ahead_give_the_donor_and_its_follower_torchtitans_step():
    plain, donor, follower = (new_optim(0.1, averages=True) for _ in range(3))
    for step in STEPS:
        draw_gradients(plain, step)
        norm = plain.step(torch.tensor(1.0), current_step=step)
        draw_gradients(donor, step)
        if step != STEPS[-1]:  # The last one clips by itself again.
            upstream.clip_ahead_of_step(donor)
            for ours, theirs in zip(follower.parameters, donor.parameters, strict=True):
                ours.grad = theirs.grad.clone()
            upstream.step_optimizers(follower, step)
            torch.testing.assert_close(bits(follower), bits(plain), rtol=0, atol=0)
        assert donor.step(torch.tensor(1.0), current_step=step) == norm
        torch.testing.assert_close(bits(donor), bits(plain), rtol=0, atol=0)
