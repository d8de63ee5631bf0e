"""The questions of an incident, in a real browser and on the command line."""
# ruff: noqa: F811

import asyncio
import json
import re
import time
from datetime import UTC, datetime, timedelta

import pytest
from playwright.sync_api import expect

from tests.actions import token_for
from tests.harness import Site, eventually
from tests.orchestrator.scripted import ScriptedModel, call
from tests.store.calls import asking, ended
from tests.telemetry.test_console import (  # noqa: F401
    MARKUP,
    console,
    go,
    http,
    page,
    running,
    signed_in,
)
from toolcell.v1 import approvals_pb2, approvals_pb2_grpc, call_pb2, record_pb2
from toolcell_runtime.store import StoreConfig, open_store

CONFIG = """
[sandbox]
warm = 1

[roles.agent]
tools = ["calculate", "run_python"]

[roles.sre]
rights = ["operate"]

[callers]
ana = { role = "agent" }
sam = { role = "sre" }

[[rules]]
name = "review"
tools = ["run_python"]
when = "args.code.contains('review')"
effect = "require_approval"
"""
MINUTE = 60 * 10**9
HOSTILE = f"\"'>{MARKUP}&x=1#\x1b[31m\u202e"
SHOWN = f"\"'>{MARKUP}&x=1#<U+001B>[31m<U+202E>"


def midnight():
    return datetime.now(UTC).replace(hour=0, minute=0, second=0, microsecond=0)


def record(store, at, seconds=0.05, outcome=call_pb2.OUTCOME_OK, host="", text="", **fields):
    intent, body = asking({"q": text}, **{"time_unix_nano": at, "tool_version": "v1", **fields})
    connections = [{"host": host, "allowed": True}] if host else []
    usage = {"wall_seconds": seconds, "warm": True}
    done = ended(intent, outcome, usage=usage, connections=connections, error=text)
    return store.ledger.settle(intent, body, done)


async def fill(home, now, slow_since):
    async with open_store(StoreConfig(), home) as store:
        versions = [record_pb2.ToolVersion(version=v, code_digest=v) for v in ("v1", "v2")]
        await store.ledger.record_versions(versions)
        writes = []
        for at in range(now - 1200 * MINUTE, now, 5 * MINUTE):
            slow = {"seconds": 2, "tool_version": "v2"} if at >= slow_since else {}
            writes.append(record(store, at, tool="search", **slow))
            writes.append(record(store, at, tool="steady"))
            writes.append(record(store, at, tool="steady"))
        broken = {"outcome": call_pb2.OUTCOME_TIMEOUT, "tool": "mail", "host": "smtp.example"}
        writes += [record(store, now - 600 * MINUTE, **broken) for _ in range(12)]
        for hours, end_user, tool in [
            (-30, "maria", "before"),
            (-20, "maria", "refund"),
            (-20, "chen", "another"),
            (0, "maria", "after"),
        ]:
            at = int((midnight() + timedelta(hours=hours)).timestamp()) * 10**9
            who = {"caller": "support", "end_user": end_user, "conversation_id": tool}
            writes.append(record(store, at, tool=tool, **who))
        names = dict.fromkeys(("tool", "caller", "end_user", "conversation_id"), HOSTILE)
        writes.append(record(store, now - MINUTE, host=HOSTILE, text=HOSTILE, **names))
        writes.append(store.ledger.record_event(HOSTILE, HOSTILE, {HOSTILE: HOSTILE}))
        await asyncio.gather(*writes)


@pytest.fixture(scope="module")
def rt(tmp_path_factory):
    left = midnight() + timedelta(1) - datetime.now(UTC)
    if left < timedelta(minutes=2):  # Or "yesterday" would change while these tests run.
        time.sleep(left.total_seconds())
    site = Site(tmp_path_factory.mktemp("incidents"), CONFIG, {"TZ": "UTC"})
    now = time.time_ns() // MINUTE * MINUTE
    site.slow_since = now - 300 * MINUTE
    asyncio.run(fill(site.home, now, site.slow_since))
    site.start()
    yield site
    site.stop()


def output(rt, *arguments):
    done = rt.cli(*arguments)
    assert done.returncode == 0, done.stderr
    return done.stdout


def column(page, number):
    return page.locator(f"tbody td:nth-child({number})")


def test_which_tool_got_slow_and_since_when(rt, page):
    go(page, "Overview")
    since = f"{datetime.fromtimestamp(rt.slow_since / 1e9, UTC):%H:%M}"
    expect(page.locator(".finding")).to_have_count(2)
    slow, failing = page.locator(".finding").all()
    expect(slow).to_contain_text(re.compile(f"search has been 4[01]× slower since .*{since}"))
    expect(slow).to_contain_text("Version v2 began to serve: its code changed.")
    expect(failing).to_contain_text("mail failed 12 of 12 calls")
    expect(page.locator("tr.slow")).to_have_count(1)
    page.locator(".figures tbody tr").first.get_by_role("link", name="search").click()

    chart = page.get_by_role("img", name="Latency. The median is")
    expect(chart).to_be_visible()
    page.wait_for_load_state()
    box, mark = chart.bounding_box(), chart.locator(".change circle").bounding_box()
    assert (mark["x"] - box["x"]) / box["width"] == pytest.approx(19 / 24, abs=0.04)
    slot = chart.locator(".slot").nth(-3)
    slot.hover()
    expect(slot.locator("text")).to_be_visible()
    expect(slot).to_contain_text("p95 2.00 s")
    slot.click()
    expect(column(page, 3)).to_have_text(["2.00 s"] * 3)
    expect(column(page, 1)).to_have_text(["search"] * 3)


def test_the_keyboard_reaches_the_failed_calls_of_an_interval(page):
    go(page, "Overview")
    page.locator("#errors summary").press("Enter")
    page.locator("#errors table").get_by_role("link", name="12 failed").press("Enter")
    expect(page.locator("tbody .badge")).to_have_text(["TIMEOUT"] * 12)
    go(page, "Calls")
    page.get_by_label("Host").fill("SMTP.example")
    page.get_by_label("Host").press("Enter")
    expect(column(page, 1)).to_have_text(["mail"] * 12)


def test_what_this_agent_did_for_this_person_yesterday_in_each_zone(page):
    go(page, "Conversations")
    page.get_by_label("End user").fill("Maria")
    page.get_by_label("Caller").fill("support")
    page.get_by_role("button", name="Yesterday").click()
    expect(page.locator(".chip")).to_have_text(["refund"])
    for zone, arrived in (("Asia/Kolkata", "09:30"), ("UTC", "04:00")):
        page.get_by_text("Times in").click()
        page.get_by_label("Time zone").fill(zone)
        page.get_by_role("button", name="Set").click()
        expect(page.get_by_text("Times in")).to_contain_text(zone)
        go(page, "Calls")
        page.get_by_label("End user").fill("maria")
        page.get_by_role("button", name="Filter").click()
        page.get_by_text("Between…").click()
        day = f"{midnight() - timedelta(1):%Y-%m-%d}"
        page.get_by_label("From").fill(f"{day}T{arrived}")
        page.get_by_label("To", exact=True).fill(f"{day}T10:00")
        page.get_by_role("button", name="Apply").click()
        expect(column(page, 4)).to_have_text([f"{day} {arrived}:00"])


@pytest.fixture(scope="module")
def conversation(rt):
    """A real run: a model turn, a call that is approved and writes a file, and the answer."""
    code = "open('out.txt', 'w').write('42')  # review"
    with ScriptedModel() as model:
        model.play([[call("run_python", code=code)], "Done."])
        ask = [
            "ask",
            "--conversation",
            "c-1",
            "--model",
            "openai-chat:scripted",
            "--base-url",
            model.url,
        ]
        rt.cli(*ask, "Go.")
        approvals = rt.operator().service(approvals_pb2_grpc.ApprovalsStub)
        [waiting] = approvals.ListApprovals(approvals_pb2.ListApprovalsRequest()).calls
        yes = approvals_pb2.ApproveCallRequest(call_id=waiting.call_id, comment=MARKUP)
        approvals.ApproveCall(yes)
        assert rt.client().wait_call(waiting.call_id).outcome == "OK"
    return "c-1"


def test_a_timeline_has_turns_calls_approvals_and_files(rt, conversation, page):
    go(page, "Conversations")
    page.locator("tbody tr", has_text="1 approved").get_by_role("link").first.click()
    steps = ["Model turn: scripted", "began to wait", f"approved run_python {MARKUP}", "OK"]
    expect(page.locator(".what")).to_contain_text(steps)
    with page.expect_download() as download:
        page.get_by_role("link", name="out.txt").click()
    assert download.value.path().read_text() == "42"

    moments = json.loads(output(rt, "audit", "timeline", "--conversation", conversation, "--json"))
    assert [each["kind"] for each in moments] == ["model", "approval", "approval", "call"]
    assert moments[3]["files"][0]["path"] == "out.txt"
    assert "file out  out.txt (2 B)" in output(rt, "audit", "timeline", "--conversation", "c-1")


def test_events_are_sentences_that_say_what_changed(rt, page):
    token_for(rt, "ana")
    rt.configure(CONFIG + "\n[grants.calculate]\nlimits = { memory_mib = 200 }\n")
    changed = "It changed grants.calculate."
    eventually(lambda: changed in output(rt, "audit", "events", "--kind", "configuration"))
    go(page, "Events")
    expect(page.locator("tbody")).to_contain_text(changed)
    page.get_by_label("Kind").fill("token")
    page.get_by_role("button", name="1 hour").click()
    expect(page.locator(".sentence summary")).to_contain_text(["was created for ana"])
    expect(page.locator("tbody")).not_to_contain_text("configuration")
    go(page, "Overview")
    expect(page.locator("#changes")).to_contain_text("Settings changed: grants.calculate.")


def test_hostile_text_stays_text_on_every_page_and_in_every_link(page):
    def check():
        expect(page.locator("main")).to_contain_text(SHOWN)
        assert page.locator("main img, script").count() == 0

    for section in ("Events", "Overview", "Conversations", "Calls"):
        go(page, section)
        check()
    for number in (5, 6):  # Its end user and its caller each narrow the list.
        column(page, number).get_by_role("link", name=MARKUP).click()
        expect(page.locator("tbody tr")).to_have_count(1)
    page.get_by_role("button", name="24 hours").click()
    expect(page.get_by_label("Caller")).to_have_value(HOSTILE)
    page.get_by_role("link", name="timeline", exact=True).click()
    check()
    expect(page.locator(".exchange dd")).to_contain_text([MARKUP] * 3)
    go(page, "Overview")
    page.get_by_role("link", name=MARKUP).click()
    check()
    page.locator("#rate .slot").click()
    expect(column(page, 1)).to_have_text([SHOWN])


def test_no_page_is_wider_than_a_phone(page):
    page.set_viewport_size({"width": 380, "height": 700})
    for section in ("Overview", "Conversations", "Calls", "Events"):
        go(page, section)
        expect(page.locator("h1")).to_have_text(section)
        page.wait_for_load_state()
        assert page.locator("html").evaluate("html => html.scrollWidth") == 380, section
    page.set_viewport_size({"width": 1280, "height": 720})


@pytest.mark.parametrize(
    ("path", "status", "words"),
    [
        ("calls?slower=5", 400, "with its unit"),
        ("calls?host=https://a.example/", 400, "is not a host"),
        ("calls?since=soon", 400, "give a time such as"),
        ("calls?since=2027-02-01&until=2027-01-01", 400, "must begin before it ends"),
        ("calls?since=1900-01-01&until=9999-12-31", 200, "steady"),
        ("events?period=ever", 400, "must be one of"),
        ("overview?tz=../../etc/passwd", 400, "There is no time zone"),
        ("overview?since=2999-01-01", 400, "has not begun"),
        ("overview?since=1990-01-01", 200, "steady"),
        ("overview?until=1990-01-01", 200, "No call arrived"),
        ("tools/nothing", 200, "No call of this tool"),
        ("timeline?conversation=nothing", 200, "No call matches"),
    ],
)
def test_an_odd_address_is_answered_or_explained(http, path, status, words):
    answer = http.get(path)
    assert (answer.status_code, words in answer.text) == (status, True)


def test_an_operator_sees_the_charts_and_nothing_of_people(rt):
    for caller, charts in (("sam", 200), ("ana", 403)):
        with running(rt, "--no-browser", TOOLCELL_TOKEN=token_for(rt, caller)) as started:
            session = started.session()
            assert session.get("overview").status_code == charts
            for path in ("conversations", "timeline?conversation=refund", "events"):
                assert session.get(path).status_code == 403
            session.close()


def test_the_command_line_answers_both_questions(rt):
    overview = output(rt, "stats")
    since = f"{datetime.fromtimestamp(rt.slow_since / 1e9, UTC):%Y-%m-%dT%H:%M:%SZ}"
    assert re.search(f"search has been 4[01]× slower since {since}", overview)
    assert "mail failed 12 of 12 calls" in overview
    suggested = re.search("toolcell (audit list .*)", overview)[1].split()
    assert len(json.loads(output(rt, *suggested, "-n", "500", "--json"))) == 60
    assert "its code changed" in output(rt, "stats", "search", "--since", "7d")
    yesterday = ["--end-user", "maria", "--since", "yesterday", "--until", "today", "--json"]
    [found] = json.loads(output(rt, "audit", "conversations", *yesterday))
    assert found["tools"] == {"refund": 1}
    failed = output(rt, "audit", "list", "--outcome", "failed", "--host", "smtp.example")
    assert failed.count("TIMEOUT") == 12
    for text in (
        overview,
        output(rt, "audit", "timeline", "--caller", HOSTILE),
        output(rt, "audit", "conversations", "--caller", HOSTILE),
        output(rt, "audit", "events", "-n", "99"),
    ):
        assert "\\x1b[31m\\u202e" in text and "\x1b" not in text
