"""Turns one replica's events into spans. Each is made once it is over, so none is open when a process dies.

An incident's trace is named after the incarnation that went, which every process that has a part in it knows, or
learns when it joins. Who exports its root follows from the events, so the replicas need no shared folder. Where two
cannot know of each other, both export it, with the same ids.
"""

import hashlib
from collections import deque
from collections.abc import Callable
from concurrent.futures import wait

from opentelemetry import trace
from opentelemetry.trace import NonRecordingSpan, SpanContext, StatusCode, TraceFlags

from titan_elastic.config.schema import Settings
from titan_elastic.history import events
from titan_elastic.history.events import Event
from titan_elastic.job.background import in_background
from titan_elastic.job.folder import RunFolder
from titan_elastic.observe.telemetry import Telemetry, attributes
from titan_elastic.protocol.intervals import crosses

_CLAIM_SECONDS = 0.2
_REMEMBERED = 1000


def _ids(incarnation: str) -> SpanContext:
    """Derives the ids of an incident's root span from the incarnation that went."""
    digest = hashlib.blake2b(incarnation.encode(), digest_size=24).digest()
    return SpanContext(int.from_bytes(digest[:16]), int.from_bytes(digest[16:]), True, TraceFlags(TraceFlags.SAMPLED))


class Traces:
    def __init__(self, settings: Settings, telemetry: Telemetry) -> None:
        self._telemetry = telemetry
        self._folder = RunFolder(settings)
        self._interval = settings.telemetry.step_interval
        self._started: Event = {}
        self._commit: Event = {}
        self._last: Event = {}
        self._failure: Event = {}
        self._rejected_at = 0.0
        self._returning = ""
        """The incident that ends with this replica's next commit."""
        self._held: list[Callable[[], object]] | None = None
        """Until this replica has joined, it cannot be sure of that incident, and its spans wait here."""
        self._peers: set[int] = set()
        """The other members."""
        self._vacancies: dict[int, Event] = {}
        """By replica, the drop or leave of each peer whose place nobody has taken."""
        self._promoted: Event = {}
        """The `spare.promoted` by which this process is about to join."""
        self._reported: deque[str] = deque(maxlen=_REMEMBERED)
        """The incidents whose root this watcher or another has exported."""

    def observe(self, event: Event) -> None:
        name, now = event["event"], event["time"]
        if not self._telemetry.exports_traces or (event.get("rank") and not name.startswith("rank.")):
            return
        if name == events.STEP_COMMITTED:
            self._step(event)
        elif name == events.STEP_REJECTED:
            self._rejected_at = self._rejected_at or now
        elif name in (events.REPLICA_DROPPED, events.REPLICA_LEFT):
            self._peer_went(event)
        elif name in (events.RANK_FAILED, events.RANK_HUNG):
            self._failure = event
        elif name == events.RUN_EXITED:
            self._exited(event)
        elif name == events.REPLICA_STARTED:
            self._start(event)
        elif name == events.REPLICA_JOINED:
            self._peers = set(event["members"]) - {event["replica"]}
            if event["subject"] == event["replica"]:
                self._join(event)
            else:
                self._peer_joined(event)
        elif name == events.SPARE_READY:
            self._stand_by(event)
        elif name == events.SPARE_PROMOTED:
            self._promoted = event
        elif name in (events.REPLICA_HEALED, events.HEAL_FAILED):
            if self._commit:  # It was only cut off, and comes back as the same incarnation.
                self._returning = self._started["incarnation"]
            fields, error = event | {"role": "receiver"}, event.get("reason")
            self._return_span("replica.heal", fields, now - event.get("seconds", 0), error)
        elif name == events.HEAL_SERVED:
            self._span("replica.heal", event | {"role": "donor"}, now - event["seconds"], within=event["follows"])
        elif name in (events.CHECKPOINT_SAVED, events.CHECKPOINT_FAILED):
            error = None if event.get("overtaken") else event.get("reason")
            self._span("checkpoint.save", event, now - event.get("seconds", 0), error=error)
        elif name == events.CHECKPOINT_LOADED:
            self._return_span("checkpoint.load", event, now - event["seconds"])
        self._last = event

    def close(self) -> None:
        """Exports the end of a replica that trained alone, which has no survivor to tell of its death."""
        self._release()
        if self._commit and not self._peers:
            self._unwitnessed(self._last, self._started["incarnation"])

    def _start(self, event: Event) -> None:
        self._release()
        self._started, self._commit, self._returning, self._rejected_at = event, {}, event["follows"], 0.0
        self._promoted, self._vacancies = {}, {}
        since = (self._last or event)["time"]
        self._held = [lambda: self._returning and self._span("replica.restart", event, since, within=self._returning)]

    def _stand_by(self, event: Event) -> None:
        """Ends this replica's return. A takeover may be days away, and belongs to another's incident."""
        self._release()
        if not self._promoted:
            self._span("spare.ready", event, (self._commit or self._started)["time"], within=self._returning)
        self._commit, self._returning, self._vacancies = {}, "", {}

    def _peer_joined(self, event: Event) -> None:
        """Exports a spare's takeover. The spare itself does not know whom it replaces."""
        subject, is_spare = event["subject"], event["subject"] in self._commit.get("spares", ())
        if self._vacancies.pop(subject, None) or not (is_spare and self._vacancies):
            return
        went = self._vacancies.pop(next(iter(self._vacancies)))
        if event["replica"] == min(set(event["members"]) & set(self._commit["members"])):
            fields = event | {"replaced": went["subject"]}
            self._span("spare.takeover", fields, went["time"], within=went["subject_incarnation"])

    def _join(self, event: Event) -> None:
        if promoted := self._promoted:
            self._promoted = {}
            self._span("replica.join", event, promoted["time"])
            return
        if seen_to_go := event.get("follows"):
            self._returning = seen_to_go
        elif self._returning:
            self._unwitnessed(self._started, self._returning)
        self._release()
        self._span("replica.join", event, self._started["time"], within=self._returning)

    def _peer_went(self, event: Event) -> None:
        self._peers.discard(event["subject"])
        self._vacancies[event["subject"]] = event
        incarnation, planned = event["subject_incarnation"], event["event"] == events.REPLICA_LEFT
        # A drop has no witness where all who saw it are leaving.
        if event["witness"] == event["replica"] or (event["witness"] is None and not planned):
            self._absence(event, incarnation, planned=planned)
        else:
            self._reported.append(incarnation)

    def _exited(self, event: Event) -> None:
        """Exports this replica's own leave, unless it ends badly among members that go on, and so has a witness."""
        self._release()
        unseen = event["outcome"] == "fatal" and (event.get("job_over") or not self._peers)
        if self._commit and (unseen or event["outcome"] in events.PLANNED_OUTCOMES):
            self._absence(event | {"subject": event["replica"]}, self._started["incarnation"], planned=True)

    def _return_span(self, name: str, event: Event, start: float, error: str | None = None) -> None:
        """Exports a span of the incident that this replica is returning from, as soon as that is known."""

        def export() -> None:
            self._span(name, event, start, within=self._returning, error=error)

        export() if self._held is None else self._held.append(export)

    def _release(self) -> None:
        held, self._held = self._held or [], None
        for export in held:
            export()

    def _unwitnessed(self, event: Event, incarnation: str) -> None:
        reason = self._failure.get("reason", "no other replica saw it go")
        self._absence(event | {"subject": event["replica"], "reason": reason}, incarnation, planned=False)

    def _is_news(self, incarnation: str) -> bool:
        """Says whether nobody is known to have exported the root of an incident, and notes that this watcher does.

        The note in the run folder is for the replica's next watcher. Without it, that one repeats the span at worst.
        """
        if incarnation in self._reported:
            return False
        self._reported.append(incarnation)
        claim = in_background(lambda: self._folder.claim(incarnation), "claim")
        return not wait([claim], _CLAIM_SECONDS).done or claim.result()

    def _absence(self, event: Event, incarnation: str, *, planned: bool) -> None:
        """Exports the span of a replica's leave or drop, which is the root of its incident."""
        if not self._is_news(incarnation):
            return
        since = (event if planned else self._commit or event)["time"]
        name, error = ("replica.leave", None) if planned else ("replica.drop", event["reason"])
        self._span(name, event, since, root_of=incarnation, error=error)
        if self._rejected_at:
            self._span("quorum.form", event, self._rejected_at, within=incarnation)

    def _step(self, event: Event) -> None:
        self._commit, self._rejected_at, self._failure = event, 0.0, {}
        self._peers = set(event["members"]) - {event["replica"]}
        returning, self._returning = self._returning, ""
        if not returning and not crosses(event["step"] - event.get("steps", 1), event["step"], self._interval):
            return
        at = event["time"] - sum(event["phases"].values())
        step = self._span("step", event, at, within=returning)
        for phase, seconds in event["phases"].items():
            span = self._telemetry.tracer.start_span(
                f"step.{phase}", trace.set_span_in_context(step), start_time=_ns(at)
            )
            span.end(_ns(at := at + seconds))

    def _span(
        self, name: str, event: Event, start: float, *, within: str = "", root_of: str = "", error: str | None = None
    ) -> trace.Span:
        ids, root = self._telemetry.ids, _ids(root_of)
        ids.trace, ids.span = (root.trace_id, root.span_id) if root_of else (None, None)
        parent = trace.set_span_in_context(NonRecordingSpan(_ids(within))) if within else None
        span = self._telemetry.tracer.start_span(name, parent, attributes=attributes(event), start_time=_ns(start))
        ids.trace = ids.span = None
        if error:
            span.set_status(StatusCode.ERROR, error)
            span.set_attribute("error.type", event["event"])
        span.end(_ns(max(event["time"], start)))
        return span


def _ns(seconds: float) -> int:
    return int(seconds * 1e9)
