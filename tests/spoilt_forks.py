"""A recipe whose import leaves every fork unable to use the device, as one that asks about the card does."""

import os

from examples.elastic_llama3 import elastic
from titan_elastic.titan import devices

__all__ = ["elastic"]
_IMPORTER = os.getpid()


def _multiply(device):
    if os.getpid() != _IMPORTER:
        raise RuntimeError("Cannot re-initialize CUDA in forked subprocess")
    return []


devices.ON_CPU, devices._wrong_types = False, _multiply
