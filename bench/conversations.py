"""Whether a workspace costs more once its caller has thousands of saved ones."""

import random

import psutil

from bench.timing import Row, check

CONFIG = '[sandbox]\nengine = "fork"\n[workspaces]\nmax_per_caller = 4\n'
FEW = 100


class _Service:
    """Each conversation opens a workspace and puts a file, so an earlier one must be saved."""

    def __init__(self, runtime, count):
        self._client, self._ids = runtime.client(), []
        self._process = psutil.Process(runtime.process.pid)
        for _ in range(count):
            self.begin()

    def begin(self):
        self._ids.append((workspace := self._client.workspace()).id)
        workspace.put("id", workspace.id.encode())

    def go_back(self):
        workspace_id = random.choice(self._ids[:-4])
        check(self._client.workspace(id=workspace_id).get("id").decode(), workspace_id)

    def cpu_ms(self):
        return sum(self._process.cpu_times()[:2]) * 1000

    def memory_mib(self):
        return self._process.memory_info().rss / 2**20


def saved_workspaces(env):
    """Two runtimes take turns, so that both meet the same load on the machine."""
    count = max(env.calls * 15, FEW)
    with env.serving(CONFIG) as one, env.serving(CONFIG) as other:
        services = _Service(one, count), _Service(other, FEW)

        def cpu_ms(step):
            before = [each.cpu_ms() for each in services]
            for each in services * FEW:
                step(each)
            return [(each.cpu_ms() - ms) / FEW for each, ms in zip(services, before, strict=True)]

        measures = [
            ("The runtime's CPU time for a new workspace", "ms", cpu_ms(_Service.begin)),
            ("The runtime's CPU time to bring one back", "ms", cpu_ms(_Service.go_back)),
            ("The runtime's memory", "MiB", [each.memory_mib() for each in services]),
        ]
    return [
        Row(f"{what}, with {count:,} saved", many, unit, f"with {FEW}", few, 0.8)
        for what, unit, (many, few) in measures
    ]
