"""`titan-elastic ctl`: hands a command to a running job, and waits until its members have agreed on it.

The command goes to several replicas under one id, and to others as those die. The job counts it once.
"""

import contextlib
import secrets
import select
import socket
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import msgspec

from titan_elastic.config import environment
from titan_elastic.config.errors import BadInput
from titan_elastic.config.live import SIZE
from titan_elastic.job import known_peers, stored_commands
from titan_elastic.job.background import brief
from titan_elastic.job.identity import secret_from_environment
from titan_elastic.job.peer_server import dial, receive_framed, send_json
from titan_elastic.job.roster import readable_entries
from titan_elastic.launch.apart import attempt
from titan_elastic.protocol.commands import RUN, SAVE, Command, Commands, latest_on, parse
from titan_elastic.protocol.effects import Answer

DONE, NOT_DONE, CANNOT_TELL = 0, 1, 3
_MOST_RECEIVERS = 3
_DIAL_SECONDS, _SILENT_HOST_SECONDS = 2.0, 10.0
_RETRY_SECONDS, _TELL_SECONDS = 0.5, 5.0
_RESTART_SECONDS = 120.0
"""How long a job that has had the command may then have no replica, before it counts as over."""
_EFFECTS = {
    "pause": "Paused after step {step}",
    "resume": "Going on after step {step}",
    "stop": "Stopping after step {step}, which is saved first",
}


def steer(run_dir: Path, words: Sequence[str], seconds: float) -> int:
    """Gives the exit code. Raises BadInput."""
    command = parse(words)
    delivery = _Delivery(run_dir, _secret(run_dir), list(words), command)
    with contextlib.closing(delivery):
        answer = delivery.wait_for_answer(seconds)
    if answer and not answer.refusal:
        print(_effect(command, answer.step))
        return DONE
    if answer or not delivery.was_sent:
        print(
            f"error: `{command.text}` was not done: {answer.refusal if answer else delivery.trouble}", file=sys.stderr
        )
        return NOT_DONE
    print(
        f"error: `{command.text}` was sent and not answered: {delivery.trouble}. It may still take effect. "
        "`titan-elastic status` shows what the job is doing",
        file=sys.stderr,
    )
    return CANNOT_TELL


def _effect(command: Command, step: int) -> str:
    if command.key == RUN:
        return _EFFECTS[str(command.value)].format(step=step)
    if command.key == SAVE:
        return f"Saving step {step}"
    if command.key == SIZE:
        return f"The job has room for {command.value} members after step {step}"
    if command.drained is not None:
        return f"Replica {command.drained} leaves after step {step}"
    return f"{command.key} is {command.value} after step {step}"


def _secret(run_dir: Path) -> bytes:
    try:
        return secret_from_environment() or attempt((run_dir / "job" / "secret").read_bytes).strip()
    except OSError as error:
        raise BadInput(
            f"A command needs the job's secret, and that cannot be read: {error}. RUN_DIR is the job.dump_folder of a "
            f"run that has started. If the job was given {environment.SECRET}, set that here too"
        ) from None


class _Delivery:
    def __init__(self, run_dir: Path, secret: bytes, words: list[str], command: Command) -> None:
        self._run_dir = run_dir
        self._secret = secret
        self._words = words
        self._command = command._replace(id=f"{time.time_ns() // 1000:014x}{secrets.token_hex(2)}")
        self._receivers: dict[socket.socket, str] = {}
        self._addresses: list[str] = []
        self.trouble = ""

    @property
    def was_sent(self) -> bool:
        return self._command.version > 0

    def wait_for_answer(self, seconds: float) -> Answer | None:
        began = alive_at = time.monotonic()
        has_told = False
        while (now := time.monotonic()) < began + seconds:
            if self._add_receivers():
                alive_at = now
            elif answer := self._stored_answer():
                return answer
            elif not self.was_sent or now > alive_at + _RESTART_SECONDS:
                return None
            for connection in select.select(list(self._receivers), [], [], _RETRY_SECONDS)[0]:
                del self._receivers[connection]
                with connection, contextlib.suppress(OSError, msgspec.DecodeError):
                    return msgspec.json.decode(receive_framed(connection), type=Answer)
            if not has_told and now > began + _TELL_SECONDS:
                has_told = True
                print("Waiting for the members' next round, which follows their step or sync interval", file=sys.stderr)
        self.trouble = f"the members did not agree on it within --wait {seconds:g}"
        return None

    def close(self) -> None:
        for connection in self._receivers:
            connection.close()

    def _add_receivers(self) -> bool:
        """Says whether any replica lives. One that is starting takes no command yet."""
        if len(self._receivers) == _MOST_RECEIVERS:
            return True
        self.trouble, is_alive = (
            f"no replica of the job in {self._run_dir} is running, or in reach from here",
            bool(self._receivers),
        )
        try:
            self._addresses = attempt(self._read_addresses)
        except OSError as error:
            self.trouble = f"the run folder cannot be read: {error}"
        for address in [each for each in self._addresses if each not in self._receivers.values()]:
            try:
                connection = dial(address, self._secret, {"op": "command"}, _DIAL_SECONDS, reach=_SILENT_HOST_SECONDS)
            except ConnectionRefusedError:
                continue
            except OSError as error:
                hint = ". Is this the job's secret?" if isinstance(error, ConnectionError) else ""
                self.trouble = f"the replica at {address} does not take it ({brief(error)}){hint}"
                continue
            is_alive = True
            if self._hand_over(connection, address):
                break  # Usually this one answers before another has to be dialled.
        return is_alive

    def _hand_over(self, connection: socket.socket, address: str) -> bool:
        try:
            holding = msgspec.json.decode(receive_framed(connection), type=Commands)
            if not self.was_sent:
                self._command = self._command._replace(version=latest_on(holding, self._command.key).version + 1)
            send_json(connection, [self._words, self._command.id, self._command.version])
        except (OSError, msgspec.DecodeError):
            connection.close()
            return False
        self._receivers[connection] = address
        return True

    def _read_addresses(self) -> list[str]:
        """Gives the furthest replicas first, and last those that have other run folders."""
        entries = sorted(readable_entries(self._run_dir), key=lambda entry: (-entry.era, -entry.step, -entry.started))
        peers = known_peers.read(self._run_dir, but_of="")
        return list(dict.fromkeys([*(entry.door for entry in entries), *(peer.address for peer in peers)]))

    def _stored_answer(self) -> Answer | None:
        """Looks whether the job took the command before its replicas went."""
        with contextlib.suppress(OSError):
            stored = latest_on(attempt(lambda: stored_commands.read(self._run_dir)), self._command.key)
            if stored.id == self._command.id:
                return Answer(stored.id, stored.step)
        return None
