"""Reads and sets the generators that a rank draws from: the host's, and its device's."""

import torch

from titan_elastic.protocol.progress import fingerprint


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


def seed_generators(device: torch.device, *parts: object) -> None:
    """Gives them a state that follows from those values alone."""
    seed = int(fingerprint(*parts), 16)
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)
