"""Runs torchrun, changed so that a stop may reach it any number of times.

A scheduler may signal the top process, every process, or both, and may repeat itself. Stock torchrun takes each
further signal for an error in its shutdown, and at the third it exits while its ranks are still saving.
"""

import signal
import sys
from typing import Any

from torch.distributed import run
from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent
from torch.distributed.elastic.multiprocessing import SignalException


def main() -> None:
    shut_down = LocalElasticAgent._shutdown

    def shut_down_undisturbed(self: LocalElasticAgent, *arguments: Any, **named: Any) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        shut_down(self, *arguments, **named)

    LocalElasticAgent._shutdown = shut_down_undisturbed  # type: ignore[method-assign]
    try:
        run.main()
    except SignalException:  # A stop is no crash, and needs no traceback.
        sys.exit(1)


if __name__ == "__main__":
    main()
