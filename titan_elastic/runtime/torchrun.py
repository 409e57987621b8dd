"""Runs torchrun, changed so that a stop may reach it any number of times, and that it ends with no traceback.

A scheduler may signal the top process, every process, or both, and may repeat itself. Stock torchrun takes each
further signal for an error in its shutdown, and at the third it exits while its ranks are still saving.
"""

import logging
import os
import signal
import sys
from typing import Any

from torch.distributed import run
from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent
from torch.distributed.elastic.multiprocessing import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError


def main() -> None:
    shut_down = LocalElasticAgent._shutdown

    def shut_down_undisturbed(self: LocalElasticAgent, *arguments: Any, **named: Any) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        shut_down(self, *arguments, **named)

    LocalElasticAgent._shutdown = shut_down_undisturbed  # type: ignore[method-assign]
    # It would complain that nobody asked for a copy of a rank's error file.
    logging.getLogger("torch.distributed.elastic.multiprocessing.errors.error_handler").disabled = True
    try:
        run.main()
    except SignalException:  # A stop is no crash, and needs no traceback.
        sys.exit(1)
    except ChildFailedError as error:
        if not any(os.path.isfile(failure.error_file) for failure in error.failures.values()):
            print(error, file=sys.stderr)  # No rank has said why.
        sys.exit(1)


if __name__ == "__main__":
    main()
