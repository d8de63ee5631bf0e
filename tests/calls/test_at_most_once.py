"""A seeded random walk: whatever happens to a request_id or to the runtime, it pays at most once.

Restarts are slow, so many independent refunds go through each. Every answer is compared with a
model of the refund's state, and a loopback bank counts the payments. WALK_SEED picks the walk.
"""

import json
import os
import random
import shutil
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace

import pytest

import toolcell
from tests.actions import approve
from tests.calls.bank import open_bank, write_refund
from tests.harness import eventually, serving
from toolcell.v1 import approvals_pb2, approvals_pb2_grpc

SEED = int(os.environ.get("WALK_SEED", "1"))
END_USERS = ("zoë@example.com", "ZOË@Example.com", "zoe\u0308@example.com")
SPELLINGS = (
    lambda text, amount: {"text": text, "amount": amount},
    lambda text, amount: {"text": text, "amount": float(amount)},
    lambda text, amount: {"pin": 0, "amount": amount, "text": text},
)
NEW, WAITING, RUNNING = "NEW", "PENDING_APPROVAL", "RUNNING"
STATES_BEFORE_EACH_DISRUPTION = {WAITING, RUNNING, "OK", "DENIED", "CANCELLED"}
MOST_RUNNING = 3
PATIENCE_SECONDS = 120


@dataclass
class Refund:
    """The model of one request_id."""

    id: str
    amount: int
    state: str = NEW
    call_id: str = ""
    spelling: int = 0
    """That of the first request."""
    result: object = None
    paid: bool = False
    approved: bool = False
    forgotten: bool = False
    """It ran after the backup that has been restored, so its arguments are lost."""
    open_requests: list = field(default_factory=list)

    def check(self, call):
        assert (call.call_id, call.outcome) == (self.call_id, self.state), (self, call)
        if self.state == "OK":
            self.result = self.result or call.result
            assert call.result == self.result  # Each run gives another result.


class Walk:
    """Takes each step on a real runtime, and on the model."""

    def __init__(self, site, bank, threads):
        self.site, self.bank, self.threads = site, bank, threads
        self.random = random.Random(SEED)
        self.refunds, self.in_backup, self.killed = [], {}, []
        self.review_above, self.seconds = 50, 600
        self.connect()

    def connect(self):
        self.clients = [toolcell.Client(self.site.address, end_user=name) for name in END_USERS]

    def disconnect(self):
        for client in self.clients:
            client.close()

    def client(self):
        return self.random.choice(self.clients)

    def having(self, *states):
        return [refund for refund in self.refunds if refund.state in states]

    def sender(self, refund, spelling):
        """A function that sends the request, unary or streamed, and returns the answer."""
        client, streamed = self.client(), self.random.random() < 0.5
        request = "refund", SPELLINGS[spelling](refund.id, refund.amount)
        if streamed:
            return lambda: list(client.stream(*request, request_id=refund.id))[-1]
        return lambda: client.call(*request, request_id=refund.id)

    # Steps of one refund.

    def ask(self, refund):
        refund.spelling = self.random.randrange(len(SPELLINGS))
        if refund.amount > self.review_above:
            call = self.sender(refund, refund.spelling)()
            refund.state, refund.call_id = WAITING, call.call_id
            refund.check(call)
            return
        self.bank.hold(refund.id)
        arguments = SPELLINGS[refund.spelling](refund.id, refund.amount)
        events = self.client().stream("refund", arguments, request_id=refund.id)
        refund.call_id = next(events).call_id
        refund.open_requests.append(self.threads.submit(lambda: list(events)[-1]))
        self.see_running(refund)

    def approve(self, refund):
        self.bank.hold(refund.id)
        approve(self.site, refund.call_id)
        refund.approved = True
        self.see_running(refund)

    def approve_too_late(self, refund):
        with pytest.raises(toolcell.RpcError) as raised:
            approve(self.site, refund.call_id)
        assert raised.value.reason == "NOT_PENDING"

    def deny(self, refund):
        approvals = self.site.operator().service(approvals_pb2_grpc.ApprovalsStub)
        approvals.DenyCall(approvals_pb2.DenyCallRequest(call_id=refund.call_id))
        self.see_ended(refund, "DENIED")

    def cancel(self, refund):
        call = self.client().cancel_call(request_id=refund.id)
        if refund.state in (WAITING, RUNNING):
            self.see_ended(refund, "CANCELLED")
        refund.check(call)

    def finish(self, refund):
        self.bank.release(refund.id)
        self.see_ended(refund, "OK")

    def repeat(self, refund):
        spelling = self.random.randrange(len(SPELLINGS))
        send = self.sender(refund, spelling)
        if refund.state == RUNNING:
            refund.open_requests.append(self.threads.submit(send))
            refund.check(self.client().get_call(refund.call_id))
        elif refund.forgotten and spelling != refund.spelling:
            self.see_refused(refund, send)
        else:
            refund.check(send())

    def reuse_for_another_amount(self, refund):
        self.see_refused(refund, self.sender(replace(refund, amount=1), 0))

    def see_refused(self, refund, send):
        with pytest.raises(toolcell.RpcError) as raised:
            send()
        error = raised.value
        assert (error.reason, error.metadata["call_id"]) == ("REQUEST_ID_USED", refund.call_id)

    def see_running(self, refund):
        assert not refund.paid
        refund.state, refund.paid = RUNNING, True
        eventually(lambda: self.bank.paid[refund.id], PATIENCE_SECONDS)

    def see_ended(self, refund, state):
        refund.state = state
        refund.check(self.client().wait_call(refund.call_id, timeout=PATIENCE_SECONDS))
        while refund.open_requests:
            refund.check(refund.open_requests.pop().result(PATIENCE_SECONDS))

    def step(self):
        has_room = len(self.having(RUNNING)) < MOST_RUNNING
        if not self.having(NEW):
            self.refunds.append(Refund(f"r{len(self.refunds)}", self.random.choice((7, 70, 90))))
        anytime = [self.repeat, self.repeat, self.reuse_for_another_amount, self.cancel]
        steps = {
            NEW: [self.ask] * has_room,
            WAITING: [*anytime, self.deny, *[self.approve] * 2 * has_room],
            RUNNING: [*anytime, self.approve_too_late, self.finish, self.finish],
        }
        ended = [refund for refund in self.refunds if refund.state not in steps]
        groups = [self.having(NEW), self.having(WAITING), self.having(RUNNING), ended]
        refund = self.random.choice(self.random.choice([group for group in groups if group]))
        if possible := steps.get(refund.state, [*anytime, self.approve_too_late]):
            self.random.choice(possible)(refund)
        self.check_payments()

    def check_payments(self):
        paid = {refund.id: self.bank.paid[refund.id] for refund in self.refunds}
        assert paid == {refund.id: int(refund.paid) for refund in self.refunds}

    def wander(self):
        """Takes at least 25 steps, and goes on until some refund is in each state."""
        for count in range(1000):
            states = {refund.state for refund in self.refunds}
            if count >= 25 and states >= STATES_BEFORE_EACH_DISRUPTION:
                return
            self.step()
        pytest.fail(f"The walk never reached {STATES_BEFORE_EACH_DISRUPTION - states}.")

    # Disruptions, which every refund goes through.

    def raise_limit(self):
        self.seconds += 1
        self.site.configure(config(self.bank, self.review_above, self.seconds))

        def seconds():
            [tool] = [tool for tool in self.site.status().tools if tool.name == "refund"]
            return json.loads(tool.grant_json)["limits"]["time_seconds"]

        eventually(lambda: seconds() == self.seconds)

    def change_rule(self):
        self.review_above = 80
        self.site.configure(config(self.bank, self.review_above, self.seconds))
        probe = {"text": "probe", "amount": 70}
        eventually(lambda: self.clients[0].call("refund", probe).outcome == "OK", interval=0.5)

    def restart(self):
        self.stop(signal.SIGTERM)
        self.start()

    def crash(self):
        self.stop(signal.SIGKILL)
        self.start()

    def back_up(self):
        self.command("audit", "backup", "backup")
        self.in_backup = {refund.id: replace(refund) for refund in self.refunds}

    def restore(self):
        self.stop(self.random.choice((signal.SIGTERM, signal.SIGKILL)))
        for path in self.site.home.glob("toolcell.db*"):
            path.unlink()
        shutil.copy(self.site.folder / "backup/toolcell.db", self.site.home)
        for refund in self.refunds:
            then = self.in_backup.get(refund.id)
            if then and then.state != NEW:
                refund.state = "UNKNOWN" if then.state in (WAITING, RUNNING) else then.state
            else:
                refund.state, refund.forgotten = "UNKNOWN" if refund.paid else NEW, refund.paid
        self.start()
        with pytest.raises(toolcell.RpcError) as raised:
            self.sender(self.refunds[-1], 0)()
        assert raised.value.reason == "STORE_RESTORED"
        self.command("audit", "confirm-restore", "--yes")

    def stop(self, how):
        if how == signal.SIGKILL:
            self.killed.append(self.site.instance_id)
        self.site.stop(how)
        for refund in self.having(RUNNING):
            refund.state = "UNKNOWN" if how == signal.SIGKILL else "CANCELLED"
            while refund.open_requests:
                request = refund.open_requests.pop()
                if not isinstance(request.exception(PATIENCE_SECONDS), toolcell.RpcError):
                    refund.check(request.result())
        self.disconnect()

    def start(self):
        self.site.start()
        self.connect()

    def command(self, *arguments):
        done = self.site.cli(*arguments)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def repeat_all(self):
        for refund in self.refunds:
            if refund.state != NEW:
                self.repeat(refund)
        self.check_payments()

    def close(self):
        self.bank.release(*(refund.id for refund in self.refunds))
        self.disconnect()
        # A restored store does not sweep away what a runtime left before the restore.
        if left := [id_ for instance in self.killed for id_ in self.site.containers(instance)]:
            subprocess.run(["docker", "rm", "--force", *left], capture_output=True, check=False)


def config(bank, review_above=50, seconds=600):
    rules = bank.config(seconds).replace("> 50", f"> {review_above}")
    return "queue.drain_seconds = 0.1\n" + rules.replace("lease_seconds = 3", "lease_seconds = 1")


@pytest.fixture
def walk(tmp_path):
    write_refund(tmp_path)
    with (
        open_bank() as bank,
        serving(tmp_path, config(bank)) as site,
        ThreadPoolExecutor(64) as threads,
    ):
        walk = Walk(site, bank, threads)
        yield walk
        walk.close()


def test_a_request_id_never_pays_twice(walk):
    others = [walk.raise_limit, walk.change_rule, walk.restart, walk.crash]
    walk.random.shuffle(others)
    # The second restore is of the same backup, so it also loses what the first one recorded.
    for disrupt in (*others[:2], walk.back_up, *others[2:], walk.restore, walk.restore):
        walk.wander()
        disrupt()
        walk.repeat_all()
    walk.wander()
    for refund in walk.having(RUNNING):
        walk.finish(refund)
    walk.repeat_all()

    assert {refund.approved for refund in walk.refunds if refund.forgotten} == {True, False}
    assert {refund.approved for refund in walk.having("OK")} == {True, False}
    assert sum(refund.paid for refund in walk.refunds) >= 15
    assert "Intact" in walk.command("audit", "verify")
