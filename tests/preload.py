"""Imported once, by the process from which test replicas are forked."""

import gc
import importlib.util

gc.disable()

from tests import bare  # noqa: E402, F401
from tests.device import replica  # noqa: E402, F401

if importlib.util.find_spec("torchtitan"):
    import titan_elastic.launch.worker
    import titan_elastic.titan.run  # noqa: F401
    from tests import hooks, tiny_model  # noqa: F401

    tiny_model.register()
gc.freeze()
