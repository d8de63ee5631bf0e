"""An image can replace the supervisor, so the runtime trusts no frame. Each ends its call alone."""

import asyncio

from tests.sandbox.rig import built_in, open_rig, run
from toolcell_runtime.images.docker_host import connect

# Answers as a supervisor would until the real call, and then runs the call's code itself.
IMPOSTOR = """
import json, marshal, os, sys, time
sys.path.insert(0, "/opt/toolcell/guest")
from frames import *
def send(kind, payload=b""): sys.stdout.buffer.write(encode(kind, payload)); sys.stdout.flush()
def end(): send(END, payload[:SEAL_BYTES] + REPORT.pack(RETURNED, 0, True, -1, 0, 0) + b"{}")
decoder = Decoder()
while data := os.read(0, 65536):
    for kind, payload in decoder.feed(data):
        if kind == PING:
            send(PONG)
        elif kind == CALL and (call := marshal.loads(payload[SEAL_BYTES:]))["warm_up"]:
            end()
        elif kind == CALL:
            exec(json.loads(call["arguments"])["code"])
            time.sleep(600)
"""

CASES = {
    "garbage": ("os.write(1, b'c\\0\\0\\0\\0')", "TOOL_ERROR", "unknown kind"),
    "huge": ("os.write(1, HEADER.pack(STDOUT, 2**31))", "TOOL_ERROR", "2,147,483,648 bytes"),
    "unfinished": ("os.write(1, HEADER.pack(END, 99))", "TIMEOUT", "time limit"),
    "endless output": ("while True: send(STDOUT, bytes(9999))", "OUTPUT_LIMIT", "output limit"),
    "endless nothing": ("while True: os.write(1, encode(STDOUT) * 9999)", "TOOL_ERROR", "flood"),
    "endless file": ("while True: send(FILE, b'a' + bytes(99999))", "OUTPUT_LIMIT", "1 MiB"),
    "escaping file": ("send(FILE, b'../a\\0x'); end()", "TOOL_ERROR", "not a file path"),
    "ungranted port": ("send(OPEN, ID_AND_NUMBER.pack(1, 22))", "TOOL_ERROR", "wrong port"),
    "no credit": (
        "send(OPEN, ID_AND_NUMBER.pack(1, 3128)); send(DATA, ID.pack(1) + bytes(2**21))",
        "TOOL_ERROR",
        "credit",
    ),
    "unsealed": ("payload = bytes(8); end()", "TOOL_ERROR", "not its supervisor's"),
    "exit": ("os._exit(3)", "TOOL_ERROR", "status 3"),
}


async def never_read(port, tunnel):
    await asyncio.Event().wait()


async def test_a_lying_supervisor_ends_its_own_call_and_is_killed_from_outside(tmp_path):
    entrypoint = (built_in("run_python").entrypoint[0], "-c", IMPOSTOR)
    async with open_rig(tmp_path, warm=0) as rig, rig.sandbox() as bystander:
        spec = rig.spec(program={"entrypoint": entrypoint}, ports=(3128,))
        assert (await rig.call(spec, {"code": "end()"})).outcome == "OK"
        for name, (code, outcome, words) in CASES.items():
            async with rig.sandbox(spec, keep=False) as sandbox:
                call = await run(
                    sandbox,
                    code,
                    time_seconds=0.5 if outcome == "TIMEOUT" else 60,
                    max_file_bytes=2**20,
                    on_connection=never_read,
                )
                with connect() as client:
                    running = client.containers(filters={"id": sandbox.id})
            assert (name, call.outcome) == (name, outcome)
            assert words in call.error
            assert not running or name == "escaping file"
            assert (await run(bystander, "print(1)")).stdout == b"1\n"
