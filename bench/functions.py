"""What a call to a function from `toolcell add python` costs, beside a call to run_python."""

from bench.comparison import GAP
from bench.timing import Row, check, interleaved, p50, timed
from tests.harness import Site, serving

_SOURCE = """
from datetime import date
from pydantic import BaseModel, Field

class Line(BaseModel):
    sku: str = Field(pattern="^[A-Z]+$")
    due: date

def multiply(a: int, b: int = 7) -> int:
    return a * b

def count(lines: list[Line]) -> int:
    return len(lines) * 21
"""
_CALLS = {
    "with plain types": ("multiply", {"a": 6}),
    "with models and a pattern": ("count", {"lines": [{"sku": "AB", "due": "2030-01-31"}] * 2}),
}


def functions(env):
    folder = env.folder()
    (folder / "sums.py").write_text(_SOURCE)
    added = Site(folder, None).cli("add", "python", "sums.py")
    assert added.returncode == 0, added.stderr
    with serving(folder, None) as runtime:
        client = runtime.client()

        def imported(name, arguments):
            return lambda: timed(lambda: check(str(client.call(name, arguments).result["result"])))

        def run_python():
            env.verify(client.call("run_python", {"code": "print(6*7)"}))

        measures = {label: imported(*call) for label, call in _CALLS.items()}
        measures["run_python"] = lambda: timed(run_python)
        for measure in measures.values():
            measure()
        times = interleaved(measures, env.calls, 2 * GAP, lambda: env.settle(runtime))
    base = p50(times["run_python"])
    return [
        Row(f"Imported function {label}, p50", p50(times[label]), "ms", "run_python", base, 1)
        for label in _CALLS
    ]
