"""What `make run` does: the whole chain if a model is configured, else the sandboxes alone."""

import asyncio
import os
import subprocess
import sys
import time

from opentelemetry import trace

import toolcell
from toolcell.telemetry import reporting
from toolcell_cli.connection import runtime_address

CALLS = [
    ("calculate", {"expression": "2 ^ 100"}),
    ("run_python", {"code": "import sys; print('Python', sys.version.split()[0])"}),
    ("run_shell", {"command": "id -u; touch /etc/passwd 2>&1 || true"}),
    ("run_python", {"code": "while True: pass"}),
]


def command(address: str, *arguments: str) -> None:
    print(f"\n$ toolcell {' '.join(arguments)}", flush=True)
    program = [sys.executable, "-P", "-m", "toolcell_cli", *arguments]
    if status := subprocess.call(program, env=os.environ | {"TOOLCELL_ADDRESS": address}):
        sys.exit(status)


async def call_all(address: str) -> None:
    async with toolcell.AsyncClient(address) as client:
        # A runtime that has been serving has done this already.
        await asyncio.gather(*(client.warm(name) for name, _ in CALLS))
        await asyncio.sleep(2)

        async def show(name: str, arguments: dict[str, str]) -> None:
            began = time.perf_counter()
            call = await client.call(name, arguments, timeout=1)
            took = (time.perf_counter() - began) * 1000
            said = call.error or " ".join(call.stdout.decode().split()) or call.result_json
            print(f"  {name:<10} {call.outcome:<7} {took:7.1f} ms  {said}", flush=True)

        with trace.get_tracer(__name__).start_as_current_span("first run"):
            await asyncio.gather(*(show(name, arguments) for name, arguments in CALLS))


def main() -> None:
    with runtime_address() as address:
        if os.environ.get("TOOLCELL_MODEL"):
            command(address, "ask", "What are 12 + 30 and 9 * 8?")
            command(address, "trace")
            return
        print("\nFour calls at once, each in its own container. The last never ends by itself.\n")
        with reporting(address, "first-run"):
            asyncio.run(call_all(address))
        command(address, "trace")
    print("\nTo add a model:  TOOLCELL_MODEL=anthropic:NAME ANTHROPIC_API_KEY=... make run")


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
