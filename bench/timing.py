"""Ways to time a call. Standard library only, since the peers' environment imports it too."""

import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

CODE, ANSWER = "print(6*7)", "42"


@dataclass
class Row:
    """One measurement: Toolcell's figure and, optionally, a rival's figure and a target."""

    measure: str
    ours: float
    unit: str
    rival: str = ""
    theirs: float | None = None
    target: float | None = None
    """How many times better than the rival. With no rival, the most that is allowed."""

    @property
    def ratio(self):
        if self.theirs is None or self.ours <= 0:
            return None
        return self.ours / self.theirs if self.unit.endswith("/s") else self.theirs / self.ours

    @property
    def met(self):
        if self.target is None:
            return None
        if not self.rival:
            return self.ours < self.target
        return self.ours <= 0 or self.ratio >= self.target


def check(answer, expected=ANSWER):
    if answer.strip() != expected:
        raise SystemExit(f"Wrong answer: {answer!r}, not {expected!r}")


def timed(call):
    """How long the call takes, in milliseconds."""
    began = time.perf_counter()
    call()
    return (time.perf_counter() - began) * 1000


def p50(values):
    return statistics.median(values)


def p99(values):
    return statistics.quantiles(values, n=100, method="inclusive")[98]


def paced(measure, count, gap):
    """Start `measure` every `gap` seconds, or as soon after as the last one has ended."""
    values = []
    for _ in range(count):
        due = time.monotonic() + gap
        values.append(measure())
        time.sleep(max(0, due - time.monotonic()))
    return values


def interleaved(measures, count, gap, settle, block=20):
    """Runs the measures in alternating blocks, so that drift in load affects all equally."""
    values = {name: [] for name in measures}
    for done in range(0, count, block):
        for name, measure in measures.items():
            settle()
            values[name] += paced(measure, min(block, count - done), gap)
    return values


def saturate(call, callers, seconds, finish=lambda: None):
    """The calls a second that `callers` threads achieve, including the time `finish` takes."""
    began = time.monotonic()
    ready = threading.Barrier(callers)

    def work(caller):
        ready.wait()
        count = 0
        while time.monotonic() < began + seconds:
            call(caller)
            count += 1
        return count

    with ThreadPoolExecutor(callers) as threads:
        count = sum(threads.map(work, range(callers)))
    finish()
    return count / (time.monotonic() - began)
