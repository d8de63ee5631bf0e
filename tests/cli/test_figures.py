from toolcell.v1.audit_pb2 import Record
from toolcell.v1.statistics_pb2 import ConfigurationChange, ToolStatistics
from toolcell.v1.traces_pb2 import Span
from toolcell_cli import figures
from toolcell_cli.audit import activity


def outage(*counts):
    intervals = [
        {"start_unix_nano": n * 10**9, "calls": calls, "failed": failed}
        for n, (calls, failed) in enumerate(counts)
    ]
    return figures.outage(ToolStatistics(intervals=intervals), 1)


def test_an_outage_is_found_across_intervals_but_not_in_a_steady_trickle():
    assert outage((50, 1), (6, 5), (6, 4), (6, 6), (50, 1)) == (10**9, 4 * 10**9, 18, 15)
    assert outage(*[(1000, 50)] * 9) is None
    assert outage((50, 0), (3, 3)) is None


def test_a_tools_changes_leave_out_the_grants_of_others():
    settings = [
        ConfigurationChange(time_unix_nano=1, keys=["grants.other"]),
        ConfigurationChange(time_unix_nano=2, keys=["grants.other", "grants.pay", "rules"]),
    ]
    own = figures.changes(ToolStatistics(tool="pay"), settings)
    assert own == [(2, "Settings changed: grants.pay, rules.")]
    assert len(figures.changes(ToolStatistics(), settings)) == 2


def test_one_conversation_id_is_two_conversations_for_two_people():
    records = [Record(intent={"conversation_id": "c", "end_user": name}) for name in "aba"]
    assert [len(each.records) for each in activity.conversations(records)] == [2, 1]


def test_a_timeline_leaves_out_the_turns_of_another_conversation_in_its_trace():
    spans = []
    for name in ("ours", "theirs"):
        agent = {"gen_ai.conversation.id": name}
        turn = {"gen_ai.operation.name": "chat", "gen_ai.request.model": name}
        spans.append(Span(span_id=name, reporter="r", attributes=agent))
        spans.append(Span(span_id=f"{name}1", parent_span_id=name, reporter="r", attributes=turn))
    record = Record(intent={"conversation_id": "ours", "tool": "pay", "time_unix_nano": 1})
    [run] = activity.timeline([record], {}, {activity.run_key(record): spans})
    assert [moment.title for moment in run.moments] == ["ours", "pay"]
