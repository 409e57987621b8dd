"""Reads and checks the input at a process's start, and never takes an outage of storage for bad input.

Bad input ends a job for good, and a replica is often started again precisely because storage failed.
"""

import sys
from collections.abc import Callable

from titan_elastic.config.errors import BadInput
from titan_elastic.config.schema import Settings
from titan_elastic.job.background import brief
from titan_elastic.job.folder import RunFolder
from titan_elastic.job.outages import StorageWait, outage_behind, probe, storage_error
from titan_elastic.launch import blame
from titan_elastic.launch.apart import attempt
from titan_elastic.launch.preflight import preflight
from titan_elastic.protocol.exits import Exit, Stop

STOPPED_EARLY = Exit(outcome="interrupted", reason="signal", message="It was stopped before it started")


def wait_for_settings(read: Callable[[], Settings], signalled: Callable[[], object] = bool) -> Settings:
    """Gives what `read` gives, once the config file's storage works. Raises BadInput, and Stop.

    The deadline is the default one, since the settings are not known yet.
    """
    outage = StorageWait(Settings())
    while True:
        try:
            return read()
        except (BadInput, OSError) as error:
            if not (cause := storage_error(error)):
                if isinstance(error, BadInput):
                    blame.stop_if_the_hosts(error, None)
                raise
        if signalled():
            raise Stop(STOPPED_EARLY)
        outage.back_off(brief(cause))


def preflight_unless_away(settings: Settings) -> None:
    """Refuses bad input. While the run folder is away, it leaves that to the workers, which wait and check again.

    Raises BadInput. Under a scheduler, it raises Stop for what may be this host's fault.
    """
    run_dir, outage = RunFolder(settings).path, None
    try:
        attempt(lambda: probe(run_dir))
        preflight(settings)
    except OSError as error:
        outage = str(error)
    except BadInput as error:
        if not (outage := outage_behind(error, run_dir)):
            if blame.is_scheduled():
                blame.stop_if_the_hosts(error, settings)
            raise
    if outage:
        print(f"warning: The replicas will wait for {run_dir}: {outage}", file=sys.stderr, flush=True)
