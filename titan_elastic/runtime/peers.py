"""This rank's connection to the same rank of the other members."""

import functools
import json
import time
from collections.abc import Callable, Sequence
from concurrent.futures import wait
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar

import torch
from torch.distributed.distributed_c10d import AllgatherOptions, AllreduceOptions, AllToAllOptions

from titan_elastic.config.resolve import connect_timeout, liveness_timeout
from titan_elastic.job.background import brief, in_kept_thread
from titan_elastic.job.peer_server import send_json
from titan_elastic.job.process import Process
from titan_elastic.protocol.members import MemberState
from titan_elastic.runtime.devices import Event, SideStream
from titan_elastic.runtime.gloo import GlooGroup
from titan_elastic.runtime.liveness import Liveness
from titan_elastic.runtime.mesh import Mesh, MeshServer
from titan_elastic.runtime.nccl import NcclGroup
from titan_elastic.runtime.ranks import Ranks

T = TypeVar("T")
DEADLINE_BYTES = 64 << 20
"""What `process_group_timeout_ms` has to cover. With more under way, a deadline is longer in proportion."""
_LARGEST_FOR_THE_MESH = 1 << 16
_POLL_SECONDS = 0.01
_COLLECTIVE = "fault_tolerance.process_group_timeout_ms"
_CONNECTING = "fault_tolerance.timeout_ms"


class Work(NamedTuple):
    """A collective that has begun."""

    wait: Callable[[], object]
    nbytes: int


class PeerFailure(Exception):
    """A collective between replicas failed. Its buffers hold garbage, and may yet be written to."""


def _given_up() -> None:
    raise ConnectionError("this replica gave the step up")


class Peers:
    """Beside the process group, each member holds an idle *liveness connection* to every other member.

    It breaks when its far end dies, vanishes or gives the group up. That ends every member's wait at once, where gloo
    would leave some to time out and NCCL would leave all.

    Notes travel over the mesh. Tensors, which must lie on `device`, travel over gloo or NCCL, except
    that a small gather in host memory takes the mesh. A collective on tensors follows the work on the calling thread's
    current stream.
    """

    def __init__(self, process: Process, ranks: Ranks, device: torch.device) -> None:
        settings, server = process.settings.fault_tolerance, process.server
        self._monitor = process.monitor
        self.group: str | None = None
        self.members: tuple[MemberState, ...] = ()
        self.incarnation = ranks.broadcast(process.incarnation)
        """The incarnation of rank 0, which is the replica's."""
        self.device = device if settings.process_group == "nccl" else torch.device("cpu")
        self.timeout = settings.process_group_timeout_ms / 1000
        self.patience = 0.0
        """What the collectives of the present step get beyond that."""
        self.connect_timeout = connect_timeout(settings)
        self._uses_nccl = settings.process_group == "nccl"
        self.computes_on = device
        self._server = server
        self._rank = ranks.rank
        self._gloo: GlooGroup | None = None
        self._nccl: NcclGroup | None = None
        self._last_nccl: NcclGroup | None = None
        self._connecting_stream = SideStream(self.device)
        self._unconfirmed = False
        self.liveness = Liveness(server, liveness_timeout(settings))
        self._broken: str | None = None
        """Why an operation was not begun. The members are out of step from then on."""
        self._meshes = MeshServer(server, self.connect_timeout)
        self._mesh: Mesh | None = None
        addresses = ranks.gather(server.address)
        server.handlers["counterpart"] = lambda connection, request: send_json(connection, addresses[request["rank"]])

    def counterpart(self, address: str, timeout: float) -> str:
        """Gives the address of this rank's counterpart in the replica at `address`, which is that of its rank 0."""
        if self._rank == 0:
            return address
        return str(self._server.ask(address, {"op": "counterpart", "rank": self._rank}, timeout))

    def expect(self, group: str, members: Sequence[MemberState], patience: float = 0.0) -> None:
        if group != self.group:
            self.give_up()
        self.group, self.members, self.patience = group, tuple(members), patience

    def connect(self) -> None:
        if self.connected:
            return
        name, members = self.group, self.members
        if name is None:
            raise PeerFailure("this replica gave the step up")
        if self._last_nccl:
            self._last_nccl.check_closing()
        addresses = [
            self._server.address if state.incarnation == self.incarnation else self._dial(state, name)
            for state in members
        ]
        longest, place = max(self.timeout, self.connect_timeout), (self.position, len(members))
        store, key = members[0].store, (int(name[-15:], 16) + self._rank) % 2**61
        gloo = self._gloo = GlooGroup(self._server.host, longest, self.computes_on)
        self._mesh = self._meshes.join(name, self.position, addresses)
        self._await_connecting(lambda: gloo.connect(store, key, *place), "connecting the members")
        if not self._uses_nccl:
            return
        if last := self._last_nccl:  # Until it is aborted, it holds streams and memory that the new one needs.
            self._await_connecting(last.closed.result, "the end of the last NCCL group")
        nccl = self._nccl = self._last_nccl = NcclGroup(self.device, longest, self.liveness.why_gone)
        connect = functools.partial(nccl.connect, self._connecting_stream, store, key + 2**61, *place)
        self._await_connecting(connect, "connecting the members over NCCL")

    @property
    def position(self) -> int:
        """Gives this replica's place among the members."""
        return [state.incarnation for state in self.members].index(self.incarnation)

    @property
    def connected(self) -> bool:
        return self._gloo is not None

    @property
    def intact(self) -> bool:
        return self.connected and not self.liveness.why_gone()

    def would_be_slowed_by(self, incarnation: str) -> bool:
        """Says whether a reduction is under way that shares its link with transfers, and does not wait for that one."""
        gloo = self._gloo
        busy = gloo is not None and not self._uses_nccl and gloo.is_busy
        return busy and all(state.incarnation != incarnation for state in self.members)

    def swap(self, note: Any) -> list[Any]:
        """Gives every member's JSON note, in the members' order."""
        data = json.dumps(note, separators=(",", ":")).encode()
        notes = self._over_the_mesh(lambda mesh: mesh.swap(data), 0, "the members")
        return json.loads(b"[%b]" % notes)  # type: ignore[no-any-return]

    def confirm(self) -> None:
        """Raises PeerFailure unless every member's collectives have ended well. Call it before a result is used.

        A kernel of NCCL that is aborted runs on to its end, and may hand the other members garbage that they take for
        a result. Over gloo that cannot happen, and nothing is sent.
        """
        if self._unconfirmed:
            self.swap(None)
            self._unconfirmed = False

    def add_up(self, tensor: torch.Tensor) -> None:
        """Sums a tensor over the members, in place. All members get the same bits."""
        self.finish(self.begin_adding(tensor))

    def begin_adding(self, tensor: torch.Tensor) -> Work:
        """Starts summing a tensor over the members.

        Does not block, and leaves any error to `finish`: it may be called inside the backward pass.
        """
        return self._begin("allreduce", AllreduceOptions(), tensor.nbytes, [tensor])

    def finish(self, *works: Work) -> None:
        """Waits for collectives, in the order in which they began. The deadline starts again as each ends."""
        self._finish(works, "the reduction")

    def gather(self, tensor: torch.Tensor) -> list[torch.Tensor]:
        if not self._uses_nccl and 0 < tensor.nbytes <= _LARGEST_FOR_THE_MESH:
            Event(self.computes_on).synchronize()  # A GPU may still be filling it.
            self._note_losses()
            data = tensor.reshape(-1).view(torch.uint8).numpy().tobytes()
            found = self._over_the_mesh(lambda mesh: mesh.gather(data), len(data) * len(self.members), "the reduction")
            return [torch.frombuffer(bytearray(each), dtype=tensor.dtype).view(tensor.shape) for each in found]
        tensors = [torch.empty_like(tensor) for _ in self.members]
        self.finish(self._begin("allgather", AllgatherOptions(), tensor.nbytes, [tensors], [tensor]))
        return tensors

    def deal_out(self, tensor: torch.Tensor) -> torch.Tensor:
        """Sends row N to member N, and gives a row from each."""
        # With no sizes, torch takes a path that mistakes a nonblocking NCCL call's "in progress" for an error.
        rows, sizes = torch.empty_like(tensor), [1] * len(self.members)
        self.finish(self.begin_dealing(tensor, sizes, rows, sizes))
        return rows

    def begin_dealing(self, tensor: torch.Tensor, to_each: list[int], into: torch.Tensor, from_each: list[int]) -> Work:
        """Starts sending so many rows to each member in turn, and receiving so many. It is as `begin_adding` is."""
        nbytes = max(tensor.nbytes, into.nbytes)
        return self._begin("alltoall_base", AllToAllOptions(), nbytes, into, tensor, from_each, to_each)

    def give_up(self) -> None:
        self.liveness.give_up(self.group)
        if self._nccl:
            self._nccl.abort()
        if self._gloo:
            self._gloo.abort()
        if self._mesh:
            self._mesh.close()
        self.group, self.members, self._gloo, self._nccl, self._mesh = None, (), None, None, None
        self._broken, self._unconfirmed = None, False

    def _dial(self, member: MemberState, group: str) -> str:
        """Opens the liveness connection to a member, and gives the address of this rank's counterpart there."""
        try:
            with self._monitor.waiting(2 * self.connect_timeout):
                address = self.counterpart(member.address, self.connect_timeout)
                self.liveness.watch(member, address, group, self.connect_timeout)
        except (OSError, ValueError) as error:
            problem = self.explain(member.address, error)
            raise PeerFailure(f"cannot reach replica {member.replica} at {member.address}: {problem}") from None
        return address

    def explain(self, address: str, error: Exception) -> str:
        """Says why a peer could not be dialled."""
        if address.startswith("127.") and not self._server.host.startswith("127."):
            return f"{brief(error)}. That is a loopback address: give it fault_tolerance.advertise_address"
        return brief(error)

    def _over_the_mesh(self, call: Callable[[Mesh], T], nbytes: int, what: str) -> T:
        mesh, results = self._mesh, list[T]()
        self._finish([Work((lambda: results.append(call(mesh))) if mesh else _given_up, nbytes)], what)
        return results[0]

    def _note_losses(self) -> None:
        """Keeps a reduction from beginning once a member is gone. Not for notes: one that has all may rightly go."""
        if gone := self.liveness.why_gone():
            self._broken = self._broken or f"{gone}, during the reduction"

    def _begin(self, name: str, options: Any, nbytes: int, *arguments: Any) -> Work:
        options.timeout = timedelta(seconds=self.timeout + self.patience + 1)
        gloo, nccl = self._gloo, self._nccl
        if not gloo:
            return Work(_given_up, 0)
        try:
            self._note_losses()
            if not self._broken and nccl:
                self._unconfirmed = True
                with self._monitor.waiting(max(self.timeout, self.connect_timeout)):  # NCCL connects at first use.
                    seconds = self._seconds_for(nbytes) + 1
                    return Work(nccl.begin(name, *arguments, options=options, seconds=seconds), nbytes)
            if not self._broken:
                return Work(gloo.begin(name, *arguments, options), nbytes)
        except Exception as error:  # A group that torchft has aborted fails an assertion.
            self._broken = f"the reduction failed: {brief(error)}"
        return Work(_given_up, 0)

    def _finish(self, works: Sequence[Work], what: str) -> None:
        at_once = 1 if self._nccl else GlooGroup.AT_ONCE
        under_way = [sum(work.nbytes for work in works[first : first + at_once]) for first in range(len(works))]
        calls = [(work.wait, self._seconds_for(nbytes)) for work, nbytes in zip(works, under_way, strict=True)]
        self._await(calls, what, _COLLECTIVE)

    def _seconds_for(self, nbytes: int) -> float:
        return self.timeout * max(nbytes / DEADLINE_BYTES, 1) + self.patience

    def _await_connecting(self, call: Callable[[], object], what: str) -> None:
        self._await([(call, self.connect_timeout)], what, _CONNECTING)

    def _await(self, calls: Sequence[tuple[Callable[[], object], float]], what: str, setting: str) -> None:
        """Makes blocking calls in another thread, one after the other, each within its seconds."""
        if self._broken:
            raise PeerFailure(self._broken)
        if not calls:
            return
        begun = [(time.monotonic(), calls[0][1])]

        def call_all() -> None:
            for call, seconds in calls:
                begun.append((time.monotonic(), seconds))
                call()

        future, seen = in_kept_thread(call_all, "peers"), 0
        with self._monitor.waiting(max(seconds for _, seconds in calls)):
            while not wait([future], _POLL_SECONDS).done:
                if (gone := self.liveness.why_gone()) and not future.done():
                    raise PeerFailure(f"{gone}, during the wait for {what}")
                since, seconds = begun[-1]
                if time.monotonic() > since + seconds:
                    raise PeerFailure(f"waited {round(seconds, 3):g} s for {what}, which is all that {setting} allows")
                if len(begun) > seen:
                    seen = len(begun)
                    self._monitor.tick()
        if error := future.exception():
            limit = f", which {setting} governs," if "Timed out" in str(error) else ""  # Gloo's own, for silence.
            raise PeerFailure(f"the wait for {what}{limit} failed: {brief(error)}")
