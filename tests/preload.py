"""Imported once, by the process from which test replicas are forked."""

import gc

gc.disable()

import titan_elastic.launch.worker  # noqa: E402
import titan_elastic.titan.run  # noqa: E402, F401
from tests import hooks, tiny_model  # noqa: E402, F401

tiny_model.register()
gc.freeze()
