"""Says in a sentence what each of the ledger's events records."""

import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from toolcell.v1.audit_pb2 import ListEventsResponse
from toolcell.v1.record_pb2 import Entry
from toolcell_cli.figures import counted

MAX_LENGTH = 400

When = Callable[[int], str]


class _Details(dict[str, Any]):
    """An event's details, and how to write a time. A state record's fields are at the top too."""

    def __init__(self, found: dict[str, Any], when: When) -> None:
        value = found.get("value")
        super().__init__({**value, **found} if isinstance(value, dict) else found)
        self._when = when

    def time(self, name: str) -> str:
        return self._when(int(self[name]))

    def reason(self) -> str:
        return f": {self['reason']}" if self.get("reason") else "."

    def counts(self) -> str:
        return ", ".join(f"{number:,} × {what}" for what, number in self["counts"].items())


def _token_created(d: _Details) -> str:
    ends = f"expires at {d.time('expire_unix_nano')}" if d["expire_unix_nano"] else "never expires"
    return f"Token {d['key']} was created for {d['caller']}. It {ends}."


def _configuration_loaded(d: _Details) -> str:
    changed = f" It changed {', '.join(d['changed'])}." if d.get("changed") else ""
    return f"A runtime loaded its configuration.{changed}"


# A text is a format string over the details.
SENTENCES: dict[str, str | Callable[[_Details], str]] = {
    "approvals.questions": lambda d: (
        f"{d['caller']} asked which calls need approval: {d.counts()}."
    ),
    "archive.finished": "The entries of archive {number} were deleted from the store.",
    "archive.written": lambda d: (
        f"Archive {d['number']} was written to {d['file']}, with {d['entries']:,} entries from "
        f"before {d.time('before')}."
    ),
    "arguments.unmasked": "The masked arguments of call {call_id} were read.",
    "bodies.erased": lambda d: (
        f"Arguments, results and files from before {d.time('before')} were erased from the store."
    ),
    "calls.turned_away": lambda d: (
        f"More calls by {d['caller']} were refused than are recorded one by one: {d.counts()}."
    ),
    "chain.diverged": (
        "A runtime had written {wrote} entries, but found {found} in the store. "
        "The store was restored or edited."
    ),
    "configuration.loaded": _configuration_loaded,
    "disabled_caller.delete": "The caller {key} was enabled again.",
    "disabled_caller.put": lambda d: f"The caller {d['key']} was disabled{d.reason()}",
    "disabled_tool.delete": "The tool {key} was enabled again.",
    "disabled_tool.put": lambda d: f"The tool {d['key']} was disabled{d.reason()}",
    "guarded_tool.delete": "The tool {key} no longer has guards to keep.",
    "guarded_tool.put": "The rules and other guards that restrict the tool {key} were noted.",
    "key.body": "The key {key} began to encrypt arguments, results and files.",
    "key.signing": "The key {key} began to sign checkpoints.",
    "lease.rejoined": "A runtime that had lost its lease took a new one.",
    "lease.revoked": "The runtime {instance} stopped renewing its lease, so its calls were ended.",
    "person.erased": lambda d: f"The data of {', '.join(d['pseudonyms'])} was erased.",
    "person.erasing": lambda d: f"The erasure of {', '.join(d['pseudonyms'])} began.",
    "restore.delete": "Calls are served again after a restore.",
    "restore.put": "Tokens are refused until an operator confirms a restore.",
    "rule_in_force.delete": "A rule was removed, or replaced by an edit of it.",
    "rule_in_force.put": lambda d: (
        f"The rule {d['name']} is in force for {counted(len(d['tools']), 'tool')}."
    ),
    "script.ended": "The paused script {call_id} was ended.",
    "script.resumed": "The paused script {call_id} went on.",
    "store.put": "The store's location was noted, so that a copy of it can be recognised.",
    "store.restore_confirmed": lambda d: (
        f"The restore was confirmed, and tokens were {'kept' if d['keep_tokens'] else 'revoked'}."
    ),
    "store.restored": lambda d: f"The store was found to be restored: {'; '.join(d['signs'])}.",
    "token.delete": "Token {key} was revoked or, having expired, removed.",
    "token.put": _token_created,
    "token_rotation.delete": "The note that token {key} had been replaced was removed with it.",
    "token_rotation.put": lambda d: (
        f"Token {d['key']} was replaced by {d['replaced_by']}, and expires at "
        f"{d.time('expire_unix_nano')}."
    ),
    "token_suspension.delete": "Token {key} is no longer suspended.",
    "token_suspension.put": "Token {key} was suspended, because its caller was removed.",
    "workspace.connections": lambda d: (
        f"Between calls, a workspace of {d['tool']} asked for "
        f"{', '.join(sorted({each.get('host', '?') for each in d['connections']}))}."
    ),
    "workspace.copied": "Workspace {workspace_id} was opened from snapshot {snapshot_id}.",
    "workspace.snapshot": "Snapshot {snapshot_id} was taken of workspace {workspace_id}.",
}


def sentence(entry: Entry, when: When, changed: Iterable[str] = ()) -> str:
    """An event of another release, whose kind or details are not known, has its details listed."""
    kind, details_json = entry.event.kind, entry.event.details_json
    try:
        details = dict(json.loads(details_json or "{}"))
    except (ValueError, TypeError, RecursionError):
        details = {"details": details_json}
    try:
        form, known = SENTENCES[kind], _Details(details | {"changed": list(changed)}, when)
        text = form.format_map(known) if isinstance(form, str) else form(known)
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError, OSError):
        facts = "; ".join(f"{name} is {value}" for name, value in details.items())
        words = kind.replace(".", " ").replace("_", " ").capitalize()
        text = f"{words}: {facts}." if facts else f"{words}."
    return text if len(text) <= MAX_LENGTH else f"{text[:MAX_LENGTH]}…"


def of_page(page: ListEventsResponse, when: When) -> Iterator[tuple[Entry, str]]:
    changed = {each.time_unix_nano: each.keys for each in page.configuration_changes}
    for entry in page.entries:
        yield entry, sentence(entry, when, changed.get(entry.time_unix_nano, ()))
