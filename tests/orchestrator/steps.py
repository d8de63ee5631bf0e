"""Short ways to script a model, and to read what it was told."""

import json
import struct
import zlib

from tests.orchestrator.scripted import call
from toolcell.v1 import approvals_pb2_grpc

PROSE = "The parcel left the depot on time and nothing was wrong with it. " * 6


def add(expression):
    return call("calculate", expression=expression)


def told(server, request=-1):
    return [json.loads(result) for result in server.requests[request].results]


def approvals(shop):
    return shop.operator().service(approvals_pb2_grpc.ApprovalsStub)


async def events_of(stream):
    return [event async for event in stream]


def is_summary(request):
    return request.system.startswith("Summarise")


def png(width, height):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + zlib.crc32(kind + data).to_bytes(4)

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, 0, 0, 0, 0))
    pixels = chunk(b"IDAT", zlib.compress(bytes((width + 1) * height)))
    return b"\x89PNG\r\n\x1a\n" + header + pixels + chunk(b"IEND", b"")
