"""Arranges calls as conversations and timelines, for the terminal and the console alike."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from toolcell import Outcome
from toolcell.v1.audit_pb2 import GetRecordResponse, Record
from toolcell.v1.record_pb2 import Intent
from toolcell.v1.traces_pb2 import Span
from toolcell_cli import waterfall
from toolcell_runtime.core.outcomes import FAILED, REFUSED

MAX_EXCERPT = 300
MAX_FILES = 20


@dataclass(frozen=True)
class Conversation:
    """One owner's calls that have the same conversation id or, having none, the same trace."""

    records: list[Record]
    """Newest first."""

    @property
    def first(self) -> Intent:
        return self.records[-1].intent

    @property
    def last(self) -> Intent:
        return self.records[0].intent

    @property
    def tools(self) -> list[tuple[str, int]]:
        return Counter(record.intent.tool for record in self.records).most_common()

    @property
    def counts(self) -> dict[str, int]:
        outcomes = [record.outcome.outcome for record in self.records]
        return {
            "failed": sum(outcome in FAILED for outcome in outcomes),
            "refused": sum(outcome in REFUSED for outcome in outcomes),
            "waiting": [*map(Outcome.from_proto, outcomes)].count(Outcome.PENDING_APPROVAL),
            "approved": sum(record.approval.approved for record in self.records),
        }


def conversations(records: Iterable[Record]) -> list[Conversation]:
    groups: dict[tuple[str, ...], list[Record]] = {}
    for record in records:
        intent = record.intent
        trace = "" if intent.conversation_id else intent.trace_id
        key = intent.caller, intent.end_user, intent.conversation_id, trace
        groups.setdefault(key, []).append(record)
    return [*map(Conversation, groups.values())]


class File(NamedTuple):
    path: str
    size: int
    sent: bool
    readable: bool
    """False if it is withheld, because the call has sensitive values."""


class Excerpt(NamedTuple):
    """The little that a timeline shows of a call's bodies, which can be large."""

    arguments: str = ""
    answer: str = ""
    files: Sequence[File] = ()
    more_files: int = 0
    erased: bool = False


def excerpt(found: GetRecordResponse) -> Excerpt:
    request, call = found.request.request, found.call
    files = [
        File(file.path, file.size, sent, bool(file.sha256))
        for sent, some in ((True, request.files), (False, call.files))
        for file in some
    ]
    stdout = call.stdout[: 4 * MAX_EXCERPT + 4].decode(errors="backslashreplace").rstrip()
    texts = request.arguments_json, call.error or stdout or call.result_json
    arguments, answer = (text[:MAX_EXCERPT] + "…" * (len(text) > MAX_EXCERPT) for text in texts)
    return Excerpt(arguments, answer, files[:MAX_FILES], len(files[MAX_FILES:]), found.erased)


def unreadable(error: Exception) -> Excerpt:
    """For a call that is damaged, or has just been archived. The rest of a timeline still shows."""
    return Excerpt(answer=f"Its record cannot be read. {error}")


class Moment(NamedTuple):
    """One line of a timeline."""

    time_unix_nano: int
    kind: Literal["model", "call", "approval"]
    title: str
    note: str = ""
    """A call's outcome, a turn's tokens or error, a rule's reason or an approver's comment."""
    seconds: float = 0
    record: Record | None = None
    excerpt: Excerpt = Excerpt()


class Run(NamedTuple):
    """The part of a conversation that is in one trace: usually one message and its answer."""

    first: Intent
    moments: list[Moment]


RunKey = tuple[str, str, str]


def run_key(record: Record) -> RunKey:
    return record.intent.trace_id, record.intent.caller, record.intent.end_user


def timeline(
    records: Sequence[Record],
    excerpts: Mapping[str, Excerpt],
    spans: Mapping[RunKey, Sequence[Span]],
) -> list[Run]:
    """Oldest first, from records that are newest first. Spans are kept for less long than calls."""
    runs: dict[RunKey, Run] = {}
    for record in reversed(records):
        if (key := run_key(record)) not in runs:
            turns = _turns(spans.get(key, ()), record.intent.conversation_id)
            runs[key] = Run(record.intent, list(turns))
        runs[key].moments.extend(_moments(record, excerpts.get(record.intent.call_id, Excerpt())))
    for run in runs.values():
        run.moments.sort(key=lambda moment: moment.time_unix_nano)
    return list(runs.values())


def hosts(record: Record) -> list[str]:
    """The hosts that a call reached or asked for."""
    named = (*(each.host for each in record.outcome.connections), *record.outcome.other_hosts)
    return list(dict.fromkeys(filter(None, named)))


def _moments(record: Record, shown: Excerpt) -> Iterator[Moment]:
    intent, approval = record.intent, record.approval
    outcome, seconds = Outcome.from_proto(record.outcome.outcome), record.outcome.usage.wall_seconds
    at = intent.time_unix_nano
    if record.HasField("approval"):
        yield Moment(
            at, "approval", f"{intent.tool} began to wait", intent.decision.reason, 0, record
        )
        verdict = f"{approval.approver} {'approved' if approval.approved else 'denied'}"
        title = f"{verdict if approval.approver else 'Nobody approved'} {intent.tool}"
        waited, at = max(0, approval.time_unix_nano - at), max(at, approval.time_unix_nano)
        yield Moment(at, "approval", title, approval.comment, waited / 1e9, record)
    yield Moment(at, "call", intent.tool, outcome, seconds, record, shown)


def _turns(spans: Sequence[Span], conversation_id: str) -> Iterator[Moment]:
    """One trace can hold several conversations. A turn is in that of the agent above it."""
    by_depth: dict[int, str] = {}
    for step in waterfall.lay_out(spans):
        span, inherited = step.span, by_depth.get(step.depth - 1, "")
        by_depth[step.depth] = whose = span.attributes.get("gen_ai.conversation.id", inherited)
        if step.kind == "model" and (not conversation_id or whose in ("", conversation_id)):
            title = span.attributes.get("gen_ai.request.model") or span.name
            seconds = (span.end_unix_nano - span.start_unix_nano) / 1e9
            yield Moment(span.start_unix_nano, "model", title, step.note, seconds)
