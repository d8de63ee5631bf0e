"""Runs the benchmarks, prints a table, and writes the same figures as JSON."""

import dataclasses
import json
import os
import platform
from pathlib import Path

import click

from bench import comparison, forks, load, scaling
from bench.code_mode import code_mode
from bench.conversations import saved_workspaces
from bench.environment import Environment
from bench.functions import functions
from bench.mcp_servers import mcp_server
from bench.workspace_files import workspace_files
from toolcell_runtime.images.docker_host import connect

DEFAULT = [
    comparison.idle,
    comparison.pandas,
    comparison.latency,
    comparison.burst,
    comparison.sustained,
    *forks.ROWS,
    *load.ROWS,
    comparison.workspaces,
    workspace_files,
    comparison.loop,
    functions,
    code_mode,
    mcp_server,
]
ROWS = {
    row.__name__: [row] for row in [*DEFAULT, comparison.fresh, saved_workspaces, *scaling.ROWS]
} | {"wide": scaling.ROWS}


def figure(value):
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def line(row):
    rival = f"{row.rival}, {figure(row.theirs)}" if row.rival else ""
    ratio = f"{figure(row.ratio)}×" if row.rival and row.ours > 0 else ""
    target = (
        "" if row.target is None else f"{row.target:.2g}×" if row.rival else f"< {row.target:g}"
    )
    verdict = {None: "", True: "met", False: "**missed**"}[row.met]
    cells = [row.measure, f"{figure(row.ours)} {row.unit}", rival, ratio, target, verdict]
    return f"| {' | '.join(cells)} |"


@click.command(help=f"ROWS are any of: {', '.join(ROWS)}.")
@click.argument("rows", nargs=-1, type=click.Choice(list(ROWS)), metavar="[ROWS]...")
@click.option("--calls", default=200, help="Calls for each latency figure.")
@click.option("--json", "path", default=".cache/bench.json", type=Path, help="Where the JSON goes.")
def main(rows, calls, path):
    with connect() as engine:
        info = engine.info()
    machine = {
        "cores": os.cpu_count(),
        "python": platform.python_version(),
        "docker": info["ServerVersion"],
        "storage": info["Driver"],
        "cgroup": info["CgroupVersion"],
    }
    print("| Measure | Toolcell | Against | Ratio | Target | |\n|---|--:|--:|--:|--:|---|")
    results = []
    with Environment(calls) as env:
        for measure in [each for name in rows for each in ROWS[name]] or DEFAULT:
            for row in measure(env):
                print(line(row), flush=True)
                results.append(dataclasses.asdict(row) | {"ratio": row.ratio, "met": row.met})
    report = json.dumps({"machine": machine, "calls": calls, "rows": results})
    path.write_text(report + "\n")
    print(f"\n{report}")


main()
