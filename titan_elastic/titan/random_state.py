"""Reads and sets the generators that a rank draws from: the host's, and its device's."""

import torch

from titan_elastic.config.exactness import needs_same_bits
from titan_elastic.config.schema import Settings
from titan_elastic.protocol.progress import fingerprint
from titan_elastic.runtime.ranks import Ranks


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


class Seeder:
    """Gives the generators states that do not depend on what this replica has drawn so far."""

    def __init__(self, device: torch.device, ranks: Ranks, settings: Settings) -> None:
        """A collective of all ranks, which must follow TorchTitan's own seeding."""
        seeds = ranks.gather(torch.initial_seed())
        self.first = seeds[0]
        """The seed of rank 0. TorchTitan has chosen which ranks share it."""
        self._offset = seeds[ranks.rank] - self.first
        self._device = device
        self._of_updates = [settings.debug.seed] if needs_same_bits(settings) else None

    def before_passes(self, seed: str, share: int) -> None:
        self._seed(seed, share)

    def before_update(self, step: int) -> None:
        """Seeded passes leave each member's generators in another state, and an optimizer may draw from them."""
        if self._of_updates:
            self._seed(self._of_updates, step)

    def _seed(self, *parts: object) -> None:
        seed = int(fingerprint(*parts, self._offset), 16)
        torch.default_generator.manual_seed(seed)
        if self._device.type != "cpu":
            torch.get_device_module(self._device).manual_seed(seed)
