"""A failover between two real PostgreSQL servers, one streaming from the other."""

import itertools
import secrets
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass

import pytest

import toolcell
from tests.actions import refusal
from tests.deploy.counter import counter
from tests.harness import eventually, serving
from tests.postgres import Postgres, postgres
from tests.store.calls import Site, run, until
from toolcell.v1 import call_pb2
from toolcell_runtime.core.errors import RequestError
from toolcell_runtime.store import keys
from toolcell_runtime.store.database import writer
from toolcell_runtime.store.drivers import driver_for

CONFIG = """
[sandbox]
warm = 2

[store]
url = "{url}"
keys = "{keys}"
lease_seconds = 6

[upstreams.witness]
url = "http://127.0.0.1:{port}"

[grants.run_python]
upstreams = ["witness"]
"""
CODE = """
import os, urllib.request
urllib.request.urlopen(os.environ["TOOLCELL_UPSTREAM_WITNESS"] + "/{id}")
print("{id}")
"""


@dataclass
class Pair:
    first: Postgres
    second: Postgres

    @property
    def url(self):
        return self.url_of(self.first, self.second)

    def url_of(self, *servers):
        hosts = ",".join(f"{server.host}:{server.port}" for server in servers)
        return f"postgresql://{self.first.user}:{self.first.password}@{hosts}/postgres"

    def replicate_synchronously(self):
        self.first.configure(synchronous_standby_names="*")
        state = "SELECT sync_state FROM pg_stat_replication"
        eventually(lambda: self.first.execute(state) == [("sync",)])

    def catch_up(self):
        [(end,)] = self.first.execute("SELECT pg_current_wal_lsn()")
        eventually(lambda: self.second.execute(f"SELECT pg_last_wal_replay_lsn() >= '{end}'")[0][0])

    def crash(self):
        self.first.stop("immediate")
        self.second.promote()

    def switch_over(self):
        """The old primary keeps its connections, and refuses to write."""
        self.first.configure(default_transaction_read_only="on")
        writing = "SELECT 1 FROM pg_stat_activity WHERE backend_xid IS NOT NULL"
        eventually(lambda: not self.first.execute(writing))
        self.catch_up()
        self.second.promote()


@pytest.fixture
def pair():
    with postgres() as first, postgres(standby_of=first) as second:
        yield Pair(first, second)


def risk(url):
    driver = driver_for(url)
    with closing(driver.connect()) as db:
        return driver.failover_risk(db)


async def test_the_store_follows_the_primary_and_says_what_a_failover_would_cost(
    pair, tmp_path, monkeypatch
):
    site = Site(tmp_path, pair.url_of(pair.second, pair.first))  # The standby is tried first.
    async with site.open() as store, site.open() as idle:
        assert "synchronous_standby_names is empty" in risk(pair.first.url())
        pair.replicate_synchronously()
        assert risk(site.url) == ""
        assert "is local" in risk(f"{site.url}?options=-csynchronous_commit%3Dlocal")

        before = await run(store)
        assert await idle.ledger.get(before.call_id)
        pair.catch_up()
        on_standby = Site(tmp_path, pair.second.url()).verify()
        assert (on_standby.problems, on_standby.bodies) == ([], 2)

        pair.switch_over()
        after = await run(store)
        # This instance has not written since, so only its read can notice the change.
        assert (await idle.ledger.get(after.call_id)).call.outcome == call_pb2.OUTCOME_OK
        assert risk(pair.second.url()) == "" != risk(site.url)

        # A promoted server that has no standby of its own yet, and is told to wait for one.
        pair.second.configure(synchronous_standby_names="*")
        monkeypatch.setattr(writer, "WAIT_SECONDS", 0.3)

        async def is_refused():
            try:
                await run(store)
            except RequestError:
                return True

        await until(is_refused)
        assert "synchronous standby" in store.problem
        monkeypatch.undo()
        pair.second.configure(synchronous_standby_names="")
        await run(store)
        assert store.problem == ""
    assert not Site(tmp_path, pair.url).verify().problems


def call(client, request_id):
    return client.call("run_python", {"code": CODE.format(id=request_id)}, request_id=request_id)


@contextmanager
def replicas(folder, pair, witness, count):
    keys.make_missing(folder / "keys")
    config = CONFIG.format(url=pair.url, keys=folder / "keys", port=witness.port)
    with ExitStack() as stack:
        yield [stack.enter_context(serving(folder / str(n), config)) for n in range(count)]


class Callers:
    """Call without pause. After an error, each sends the same request to the next replica."""

    def __init__(self, sites):
        self.clients = [site.client() for site in sites]
        self.answers, self.times = {}, []
        self._stop = threading.Event()

    @contextmanager
    def running(self, count):
        with ThreadPoolExecutor(count) as threads:
            callers = [threads.submit(self._keep_calling, n) for n in range(count)]
            try:
                yield
            finally:
                self._stop.set()
        for caller in callers:
            caller.result()

    def wait_for(self, more):
        wanted = len(self.times) + more
        eventually(lambda: len(self.times) >= wanted, timeout=120)

    def _keep_calling(self, first):
        clients = itertools.islice(itertools.cycle(self.clients), first, None)
        while not self._stop.is_set():
            request_id = secrets.token_hex(8)

            def answered(request_id=request_id):
                try:
                    return call(next(clients), request_id)
                except toolcell.RpcError as error:
                    assert (
                        error.code.name == "UNAVAILABLE" or error.reason == "OUTCOME_NOT_RECORDED"
                    )

            self.answers[request_id] = answer = eventually(answered, interval=0.2)
            if answer.outcome == "OK":
                self.times.append(time.monotonic())


@pytest.mark.parametrize(
    ("fail_over", "count", "calls"),
    [
        pytest.param(Pair.crash, 1, 8, id="short"),
        pytest.param(Pair.crash, 2, 60, marks=pytest.mark.integration, id="crash"),
        pytest.param(Pair.switch_over, 2, 60, marks=pytest.mark.integration, id="read-only"),
    ],
)
def test_a_failover_under_load_loses_no_answered_call(pair, tmp_path, fail_over, count, calls):
    pair.replicate_synchronously()
    with counter() as witness, replicas(tmp_path, pair, witness, count) as sites:
        callers = Callers(sites)
        with callers.running(4 * count):
            callers.wait_for(calls)
            fail_over(pair)
            promoted = time.monotonic()
            callers.wait_for(calls + 4 * count)
        resumed = min(at for at in callers.times if at > promoted) - promoted
        print(f"{len(callers.answers)} answers; the first came {resumed:.2f} s after promotion")

        for request_id, answer in callers.answers.items():
            # A call whose start was being committed can be cancelled. It says so, and never ran.
            ran = {"OK": 1, "CANCELLED": 0}[answer.outcome]
            assert witness.seen[request_id] == ran
            recorded = callers.clients[-1].get_call(answer.call_id)
            assert (recorded.outcome, recorded.stdout) == (answer.outcome, answer.stdout)
            if ran:
                assert call(callers.clients[0], request_id).call_id == answer.call_id
        assert witness.seen.keys() <= callers.answers.keys() and max(witness.seen.values()) == 1
        for site in sites:
            assert call(site.client(), secrets.token_hex(8)).outcome == "OK"
            assert site.status().store_problem == ""
        verified = sites[0].cli("audit", "verify")
        assert verified.returncode == 0, verified.stdout + verified.stderr


@pytest.mark.integration
def test_commits_lost_with_an_asynchronous_standby_are_noticed_and_no_call_runs_again(
    pair, tmp_path
):
    with counter() as witness, replicas(tmp_path, pair, witness, 1) as [site]:
        client = site.client()
        assert "a failover can lose" in site.cli("status").stdout
        kept = call(client, "kept")
        pair.catch_up()
        pair.second.stop()
        assert call(client, "lost").outcome == "OK"
        pair.first.stop("immediate")
        pair.second.start()
        pair.second.promote()

        eventually(lambda: refusal(lambda: call(client, "new")) == "STORE_RESTORED")
        assert "failover" in site.status().store_problem
        eventually(lambda: site.cli("audit", "confirm-restore", "--yes").returncode == 0)
        eventually(lambda: not site.status().store_problem)
        assert call(client, "kept").stdout == kept.stdout
        assert call(client, "lost").outcome == "UNKNOWN"
        assert call(client, "another").outcome == "OK"
        assert witness.seen == {"kept": 1, "lost": 1, "another": 1}
        verified = site.cli("audit", "verify")
        assert verified.returncode == 1 and "had lost or changed entries" in verified.stdout
