import queue
import re
import shutil
import signal
import subprocess
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import httpx2
import pytest
from playwright.sync_api import expect, sync_playwright

from tests.harness import TOOLCELL
from tests.telemetry.receivers import posting_to
from toolcell.v1 import traces_pb2, traces_pb2_grpc

MARKUP = "<img src=x onerror=alert(1)><script>alert(2)</script>"

expect.set_options(timeout=60_000)


class Console:
    def __init__(self, process):
        self._links = queue.Queue()
        threading.Thread(target=self._read, args=[process.stdout], daemon=True).start()

    def _read(self, lines):
        for line in lines:
            for link in re.findall(r"(?:http|file)://\S+", line):
                self._links.put(link)

    def link(self):
        """The login link that has not been used yet."""
        return self._links.get(timeout=60)

    def session(self):
        client = httpx2.Client(trust_env=False, timeout=60)
        home = client.get(self.link(), follow_redirects=True)
        client.base_url = str(home.url).removesuffix("runs")
        client.origin = f"http://127.0.0.1:{home.url.port}"
        return client


@contextmanager
def running(rt, *options, **env):
    command = [TOOLCELL, "console", *options]
    with subprocess.Popen(command, env=rt.env | env, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield Console(process)
        finally:
            process.send_signal(signal.SIGINT)
            assert process.wait(60) == 0


@pytest.fixture(scope="module")
def console(rt):
    with running(rt, "--no-browser") as started:
        yield started


@pytest.fixture(scope="module")
def http(console):
    client = console.session()
    yield client
    client.close()


@pytest.fixture(scope="module")
def signed_in(console, tmp_path_factory):
    """A browser that came in as a user's does: from a file that forwards to the link."""
    forward = tmp_path_factory.mktemp("login") / "console.html"
    forward.write_text(f'<meta http-equiv="refresh" content="0;url={console.link()}">')
    with sync_playwright() as playwright:
        chromium = shutil.which("chromium")
        assert chromium, "Install Chromium: apt-get install chromium"
        browser = playwright.chromium.launch(executable_path=chromium)
        page = browser.new_page()
        page.goto(forward.as_uri(), wait_until="commit")
        page.wait_for_url("**/runs")
        yield page, page.url.removesuffix("runs")
        browser.close()


@pytest.fixture
def page(signed_in):
    """On the first page. Fails the test if anything is loaded from outside, or is blocked."""
    page, base = signed_in
    surprises = []
    listeners = {
        "request": lambda request: request.url.startswith(base) or surprises.append(request.url),
        "console": lambda message: surprises.append(message.text),
        "dialog": lambda dialog: (surprises.append(dialog.message), dialog.dismiss()),
    }
    for event, listener in listeners.items():
        page.on(event, listener)
    page.goto(base)
    yield page
    for event, listener in listeners.items():
        page.remove_listener(event, listener)
    assert surprises == []


def go(page, section):
    page.locator("nav").get_by_role("link", name=section).click()


def pending(rt, code="print(6 * 7)"):
    call = rt.client().call("run_python", {"code": f"{code}  # review"})
    assert call.outcome == "PENDING_APPROVAL"
    return call


def test_chromium_opens_a_trace_and_follows_it_to_the_record(rt, page):
    call = rt.client().call("calculate", {"expression": "17 * 23"})
    go(page, "Runs")
    page.get_by_role("link", name="call calculate").first.click()
    expect(page.locator(".byline")).to_contain_text(call.trace_id)
    expect(page.locator(".phases")).to_contain_text("take sandbox")
    page.wait_for_load_state()
    root = page.locator(".waterfall details").first
    drawn, track = (root.locator(part).last.bounding_box() for part in ("rect", "svg"))
    assert drawn["width"] == pytest.approx(track["width"], abs=1)
    root.locator("summary").click()
    root.get_by_role("link", name="Full record").click()
    expect(page.locator("#result")).to_contain_text("391")


def test_chromium_approves_a_call_and_sees_it_run(rt, page):
    call = pending(rt, "import time; time.sleep(1); print(6 * 7)")
    go(page, "Approvals")
    card = page.locator(f"[id='{call.call_id}']")
    expect(card).to_contain_text("print(6 * 7)")
    card.get_by_label("Comment").fill("looks fine")
    card.get_by_label("Comment").press("Enter")
    assert rt.client().get_call(call.call_id).outcome == "PENDING_APPROVAL"
    card.get_by_role("button", name="Approve").click()
    page.get_by_role("link", name="See its record").click()
    expect(page.locator("#stdout")).to_have_text("42")
    expect(page.locator("h1 .badge")).to_have_text("OK")
    expect(page.locator("#decision")).to_contain_text(re.compile(r"operator.*looks fine", re.S))
    page.get_by_role("link", name="trace", exact=True).click()
    expect(page.locator(".waterfall")).to_contain_text("continue run_python")
    expect(page.locator(".phases").last).to_contain_text("approval")


def test_chromium_denies_a_call_and_it_never_runs(rt, page):
    call = pending(rt)
    go(page, "Approvals")
    page.locator(f"[id='{call.call_id}']").get_by_role("button", name="Deny").click()
    expect(page.locator(".notice.good")).to_contain_text("denied")
    ended = rt.client().get_call(call.call_id)
    assert (ended.outcome, ended.sandbox_id) == ("DENIED", "")
    go(page, "Runs")
    page.get_by_label("Trace id").fill(call.trace_id)
    page.get_by_role("button", name="Filter").click()
    expect(page.locator(".cards .badge")).to_have_text(["PENDING APPROVAL", "DENIED"])


def test_chromium_shows_a_tools_html_and_escape_codes_as_plain_text(rt, page):
    written = f"{MARKUP}\x1b[31m\r\u202e\u200b\U000e0141é"
    shown = f"{MARKUP}<U+001B>[31m<U+000D><U+202E><U+200B><U+E0141>é"
    rt.client(end_user=MARKUP).call("run_python", {"code": f"print({written!r})"})
    go(page, "Calls")
    expect(page.locator("tbody tr").first).to_contain_text(MARKUP)
    page.get_by_role("link", name="run_python").first.click()
    expect(page.locator("#stdout")).to_have_text(shown)
    assert page.locator("main img, script").count() == 0

    call = pending(rt, f"# {written}")
    go(page, "Approvals")
    expect(page.locator(f"[id='{call.call_id}']")).to_contain_text(shown)
    assert page.locator("main img, script").count() == 0


def test_chromium_shows_a_reporters_html_as_plain_text(rt, page, trace_id):
    keys = ["request.model", "usage.input_tokens", "response.finish_reasons", MARKUP]
    turn = traces_pb2.Span(
        trace_id=trace_id,
        span_id="1" * 16,
        name=f"</title>{MARKUP}",
        start_unix_nano=1,
        end_unix_nano=time.time_ns(),
        attributes={"gen_ai.operation.name": "chat"} | {f"gen_ai.{key}": MARKUP for key in keys},
    )
    stub = rt.client().service(traces_pb2_grpc.TracesStub)
    stub.ReportSpans(traces_pb2.ReportSpansRequest(spans=[turn]))
    go(page, "Runs")
    page.get_by_role("link", name=MARKUP).click()
    expect(page.locator("h1")).to_contain_text(turn.name)
    expect(page.locator(".legend")).to_contain_text("reported by local")
    assert page.locator("main img, script").count() == 0


def test_chromium_filters_calls_and_shows_tools_with_their_grants(rt, page):
    client = rt.client(token=rt.tokens["relay"])
    client.call("calculate", {"expression": "1 + 1"})
    client.call("calculate", {"wrong": 1})
    go(page, "Calls")
    page.get_by_label("Caller").fill(" relay ")
    page.get_by_role("button", name="Filter").click()
    expect(page.locator("tbody .badge")).to_have_text(["INVALID ARGUMENTS", "OK"])
    page.get_by_label("Outcome").select_option("OK")
    page.get_by_role("button", name="1 hour").click()
    expect(page.locator("tbody .badge")).to_have_text(["OK"])
    go(page, "Tools")
    page.locator("#run_python").get_by_text("Grant").click()
    expect(page.locator("#run_python").get_by_text("memory_mib")).to_be_visible()
    expect(page.locator(".tiles")).to_contain_text("Warm sandboxes")


def test_a_form_on_another_local_port_cannot_approve(rt, signed_in):
    page, base = signed_in
    call = pending(rt)
    form = (
        f'<form method="post" action="{base}approvals/{call.call_id}">'
        '<button name="decision" value="approved">Go</button></form>'
    )
    with posting_to(lambda *_: ("text/html", form.encode())) as other:
        assert page.context.cookies(other) == []
        assert page.context.cookies(base) != []
        page.goto("about:blank")
        page.set_content(f'<form method="post" action="{other}"><button>Open</button></form>')
        page.get_by_role("button", name="Open").click()
        page.get_by_role("button", name="Go").click()
        expect(page.locator("body")).to_contain_text("another site")
    assert rt.client().get_call(call.call_id).outcome == "PENDING_APPROVAL"


@pytest.mark.parametrize("origin", [None, "null", "https://example.com", "http://127.0.0.1:1"])
def test_a_decision_needs_the_consoles_own_origin(rt, http, origin):
    call, form = pending(rt), {"decision": "denied"}
    path = f"approvals/{call.call_id}"
    assert (
        http.post(path, data=form, headers={"origin": origin} if origin else {}).status_code == 403
    )
    assert rt.client().get_call(call.call_id).outcome == "PENDING_APPROVAL"
    assert http.post(path, data=form, headers={"origin": http.origin}).status_code == 303
    assert http.post(path, data=form, headers={"origin": http.origin}).status_code == 409


def test_a_page_needs_the_session_and_a_loopback_host(http):
    page = http.get("runs")
    assert page.status_code == 200
    assert page.headers["content-security-policy"].startswith("default-src 'none';")
    assert httpx2.get(page.url, trust_env=False).status_code == 401
    assert http.get("runs", headers={"cookie": "toolcell_session=guess"}).status_code == 401
    cookie = {"cookie": page.request.headers["cookie"]}
    for host, status in [("localhost:9000", 200), ("localhost.example.com", 421), ("", 421)]:
        assert http.get("runs", headers=cookie | {"host": host}).status_code == status


def test_the_browser_is_given_a_private_file_and_never_the_token(rt):
    with running(rt, BROWSER="echo %s") as console:
        link, opened = console.link(), Path(console.link().removeprefix("file://"))
        assert link in opened.read_text()
        assert opened.parent.stat().st_mode & 0o077 == 0
    assert not opened.exists()


def test_a_login_link_works_once(console):
    link = console.link()
    assert httpx2.get(link + "é", trust_env=False).status_code == 401
    first, second = (httpx2.get(link, trust_env=False) for _ in range(2))
    assert (first.status_code, second.status_code) == (303, 401)
    assert "HttpOnly" in first.headers["set-cookie"]


@pytest.mark.parametrize(
    ("path", "status", "words"),
    [
        ("runs/nonsense", 400, "32 hex digits"),
        (f"runs/{'a' * 32}", 404, "There is no trace"),
        ("runs?page=x", 400, "page_token"),
        ("calls/nonsense", 404, "There is no call"),
        ("calls?outcome=GREAT", 400, "must be one of"),
        ("static/%2e%2e/gate.py", 404, "Not found"),
    ],
)
def test_a_wrong_address_is_explained(http, path, status, words):
    page = http.get(path)
    assert page.status_code == status
    assert words in page.text


def test_the_console_has_only_its_users_rights(rt):
    own = rt.client(token=rt.tokens["ana"]).call("calculate", {"expression": "1"})
    other = pending(rt)
    with running(rt, "--no-browser", TOOLCELL_TOKEN=rt.tokens["ana"]) as console:
        http = console.session()
        assert http.get(f"runs/{own.trace_id}").status_code == 200
        assert http.get(f"runs/{other.trace_id}").status_code == 404
        assert {http.get(path).status_code for path in ("calls", "approvals", "tools")} == {403}
        form, origin = {"decision": "approved"}, {"origin": http.origin}
        assert http.post(f"approvals/{other.call_id}", data=form, headers=origin).status_code == 403
        http.close()
