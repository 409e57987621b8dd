"""Reads and checks the input at a process's start, and never takes an outage of storage for bad input.

Bad input ends a job for good, and a replica is often started again precisely because storage failed.
"""

import os
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import wait
from typing import TypeVar

from titan_elastic.config.errors import BadInput
from titan_elastic.config.load import named_recipe
from titan_elastic.config.schema import Settings
from titan_elastic.job.background import brief, in_background
from titan_elastic.job.folder import RunFolder
from titan_elastic.job.outages import StorageWait, outage_behind, probe, storage_error, unavailable
from titan_elastic.job.stalls import any_wait
from titan_elastic.launch import blame
from titan_elastic.launch.apart import attempt
from titan_elastic.launch.preflight import preflight
from titan_elastic.launch.settings import read_settings
from titan_elastic.protocol.exits import Exit, Stop
from titan_elastic.spool.console import say

STOPPED_EARLY = Exit(outcome="interrupted", reason="signal", message="It was stopped before it started")
T = TypeVar("T")
_POLL_SECONDS = 0.1
_SLOW_SECONDS = 5.0


def unless_stuck(call: Callable[[], T], settings: Settings, signalled: Callable[[], object]) -> T:
    """Gives what `call` gives in a thread. Raises Stop on a signal, and once a file system has held it for too long.

    Only such a wait has a deadline, since the call may take a download.
    """
    work, stuck_in, since, told = in_background(call, "start"), None, 0.0, False
    seconds = settings.fault_tolerance.quorum_timeout_seconds
    while not (wait([work], _POLL_SECONDS).done or signalled()):
        if (now_in := any_wait(os.getpid())) != stuck_in:
            stuck_in, since = now_in, time.monotonic()
        elif stuck_in and time.monotonic() > since + seconds:
            raise Stop(unavailable(f"no answer from {stuck_in}"))
        elif stuck_in and time.monotonic() > since + _SLOW_SECONDS and not told:
            told = True
            say("WARNING", f"Waiting up to {seconds:g} s for storage: {stuck_in} hangs", sys.stderr)
    if signalled():  # It may have gone to the site's hook too, whose death is then no fault of the host.
        raise Stop(STOPPED_EARLY)
    return work.result()


def settings_unless_stuck(arguments: Sequence[str], signalled: Callable[[], object]) -> Settings:
    """Reads the settings in a process whose signal handlers only take note. Raises BadInput, and Stop."""

    def read() -> Settings:
        if named_recipe(arguments):  # The user's code may need the main thread, as `signal.signal` does.
            return read_settings(arguments)
        return unless_stuck(lambda: read_settings(arguments), Settings(), signalled)

    return wait_for_settings(read, signalled)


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
        say("WARNING", f"The replicas will wait for {run_dir}: {outage}", sys.stderr)
