"""The installed commands, run as a user would."""

import contextlib
import subprocess
import sys
from pathlib import Path

import psutil

from tests.harness import DEMO, flags, wait_until
from titan_elastic.history.reader import read_history

BIN = Path(sys.executable).parent


class Launch:
    def __init__(self, folder, *arguments, settings=None):
        self.folder = folder
        self.log = folder.with_suffix(".log")
        command = [BIN / "titan-elastic", "launch", "--job.config_file", DEMO, "--job.dump_folder", folder]
        with self.log.open("w") as log:
            self.process = subprocess.Popen([*command, *arguments, *flags(settings or {})], stdout=log, stderr=log)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in [*self.descendants(), self.process]:
            with contextlib.suppress(psutil.Error):
                process.kill()
        self.process.wait()

    def descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True) if self.process.poll() is None else []

    def events(self, name, **fields):
        return [e for e in read_history(self.folder) if e["event"] == name and fields.items() <= e.items()]

    def wait_for(self, name, count=1, patience=300, **fields):
        return wait_until(lambda: self.events(name, **fields)[count - 1 :], self.log.read_text, patience, every=0.2)[0]


def all_gone(processes):
    def gone(process):
        with contextlib.suppress(psutil.Error):
            return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
        return True

    return all(map(gone, processes))
