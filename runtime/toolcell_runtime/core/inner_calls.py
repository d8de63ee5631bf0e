"""What the caller of a script is told about the calls that the script made."""

from collections import Counter
from collections.abc import Mapping, Sequence

from toolcell import Outcome
from toolcell.v1 import call_pb2

_MAX_LISTED = 20
_NOTHING_RAN = frozenset(
    (
        *(call_pb2.OUTCOME_INVALID_ARGUMENTS, call_pb2.OUTCOME_UNKNOWN_TOOL),
        *(call_pb2.OUTCOME_DENIED, call_pb2.OUTCOME_PENDING_APPROVAL),
        *(call_pb2.OUTCOME_OVERLOADED, call_pb2.OUTCOME_REJECTED),
    )
)


def waiting_for(call: call_pb2.Call) -> list[call_pb2.InnerCall]:
    return [each for each in call.inner_calls if each.outcome == call_pb2.OUTCOME_PENDING_APPROVAL]


def pause_message(call: call_pb2.Call) -> str:
    waiting = ", ".join(f"{each.call_id} ({each.tool})" for each in waiting_for(call))
    return f"The script is paused until a person approves or denies these of its calls: {waiting}."


def effects(calls: Sequence[call_pb2.InnerCall], arguments: Mapping[str, str] | None = None) -> str:
    """Which calls of a failed script ran. Those with `arguments`, by id, are listed singly."""
    ran, arguments = [each for each in calls if each.outcome not in _NOTHING_RAN], arguments or {}
    if not ran:
        return "None of the script's calls ran." if calls else ""
    listed = [each for each in ran if each.call_id in arguments][:_MAX_LISTED]
    lines = [f"- {each.tool}({arguments[each.call_id]}): {_name(each)}" for each in listed]
    others = Counter((each.tool, _name(each)) for each in ran if each not in listed)
    lines += [f"- {tool}: {count:,} {outcome}" for (tool, outcome), count in others.items()]
    heading = "These calls have already run. Each that is OK took effect, and any other may have:"
    return "\n".join([heading, *lines])


def add_earlier_calls(call: call_pb2.Call, paused: call_pb2.Call) -> None:
    """For a script that ends after a pause, without having run again."""
    if call.outcome in _NOTHING_RAN:  # That would be untrue, and invite the caller to repeat it.
        call.outcome = call_pb2.OUTCOME_TOOL_ERROR
    call.inner_calls.extend(paused.inner_calls)
    call.attempts = paused.attempts
    call.error += f"\n{effects(paused.inner_calls)}"


def _name(call: call_pb2.InnerCall) -> str:
    return Outcome.from_proto(call.outcome).value
