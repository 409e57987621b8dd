"""The installed commands, run as a user would."""

import contextlib
import re
import subprocess
import sys
from pathlib import Path

import psutil

from tests.harness import DEMO, ROOT, assert_valid, flags, wait_until
from tests.histories import read_history

BIN = Path(sys.executable).parent
TINY_RECIPE = ("--module=tests.tiny_model", "--config=recipe")


def config_without_a_model(folder):
    """The demo's, to go with a recipe."""
    config = folder / "demo-without-its-model.toml"
    config.write_text(re.sub(r"(?s)\[model\].*?(?=\[lr_scheduler)", "", DEMO.read_text()))
    return config


class Run:
    """A run folder that some command fills, and that command's output."""

    def __init__(self, folder):
        self.folder = folder
        self.log = folder.with_suffix(".log")

    @property
    def output(self):
        return self.log.read_text() if self.log.exists() else ""

    def events(self, name, **fields):
        return [e for e in read_history(self.folder) if e["event"] == name and fields.items() <= e.items()]

    def wait_for(self, name, count=1, patience=300, **fields):
        return wait_until(lambda: self.events(name, **fields)[count - 1 :], lambda: self.output[-5000:], patience, 0.2)[
            0
        ]

    def commits(self):
        """Each once, also those that were given up."""
        return [event for event in self.events("step.committed", rank=0) if event["replica"] == event["members"][0]]

    def assert_valid(self):
        assert_valid(self.folder)


class Launch(Run):
    def __init__(self, folder, *arguments, settings=None, config=DEMO, log=None):
        super().__init__(folder)
        self.log = log or self.log
        command = [BIN / "titan-elastic", "launch", "--job.config_file", config, "--job.dump_folder", folder]
        with self.log.open("w") as output:
            self.process = subprocess.Popen(
                [*command, *arguments, *flags(settings or {})], stdout=output, stderr=output, cwd=ROOT
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in [*self.descendants(), self.process]:
            with contextlib.suppress(psutil.Error):
                process.kill()
        self.process.wait()

    def descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True) if self.process.poll() is None else []


def send(processes, number):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def all_gone(processes):
    def gone(process):
        with contextlib.suppress(psutil.Error):
            return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
        return True

    return all(map(gone, processes))
