"""Reads and sets the generators that a rank draws from: the host's, and its device's."""

import torch


def random_state(device: torch.device) -> dict[str, torch.Tensor]:
    """Gives copies of the generators' states, by type of device."""
    states = {"cpu": torch.get_rng_state()}
    if device.type != "cpu":
        states[device.type] = torch.get_device_module(device).get_rng_state(device)
    return states


def set_random_state(states: dict[str, torch.Tensor], device: torch.device) -> None:
    torch.set_rng_state(states["cpu"])
    if device.type != "cpu":
        torch.get_device_module(device).set_rng_state(states[device.type], device)
