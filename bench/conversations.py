"""Whether a workspace costs more once its caller has thousands of saved ones."""

import random
from functools import partial

import psutil

from bench.timing import Row, check

CONFIG = '[sandbox]\nengine = "fork"\n[workspaces]\nmax_per_caller = 4\n'
SAMPLE = 100


def saved_workspaces(env):
    """Each conversation opens a workspace and puts a file, so an earlier one must be saved."""
    count, ids = max(env.calls * 15, 3 * SAMPLE), []
    with env.serving(CONFIG) as runtime:
        client, process = runtime.client(), psutil.Process(runtime.process.pid)

        def begin():
            ids.append((workspace := client.workspace()).id)
            workspace.put("id", workspace.id.encode())

        def return_to(workspace_id):
            check(client.workspace(id=workspace_id).get("id").decode(), workspace_id)

        def cpu_ms(steps):
            before = sum(process.cpu_times()[:2])
            for step in steps:
                step()
            return (sum(process.cpu_times()[:2]) - before) * 1000 / len(steps)

        def costs(total):
            while len(ids) < total - SAMPLE:
                begin()
            earlier = [partial(return_to, each) for each in random.sample(ids, SAMPLE)]
            return cpu_ms([begin] * SAMPLE), cpu_ms(earlier), process.memory_info().rss / 2**20

        few, many = costs(2 * SAMPLE), costs(count)
    measures = [
        ("The runtime's CPU time for a new workspace", "ms"),
        ("The runtime's CPU time to bring one back", "ms"),
        ("The runtime's memory", "MiB"),
    ]
    return [
        Row(f"{what}, with {count:,} saved", late, unit, f"with {2 * SAMPLE}", early, 0.8)
        for (what, unit), late, early in zip(measures, many, few, strict=True)
    ]
