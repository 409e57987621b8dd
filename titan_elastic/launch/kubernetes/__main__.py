"""`python -m titan_elastic.launch.kubernetes STATEFULSET`: the command of the controller's container."""

import argparse
import signal
import sys

from titan_elastic.config.errors import BadInput
from titan_elastic.launch.kubernetes.api import Api
from titan_elastic.launch.kubernetes.controller import Controller

if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        prog="python -m titan_elastic.launch.kubernetes",
        description="Ends a run that is over, and moves replicas off dead and bad nodes.",
    )
    parser.add_argument("statefulset", help="the name of the replicas' StatefulSet, in this pod's namespace")
    name = parser.parse_args().statefulset
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # A container's first process would ignore it.
    try:
        Controller(Api(), name).run()
    except BadInput as error:
        parser.error(str(error))
