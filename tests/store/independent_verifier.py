"""A verifier written from docs/reference/ledger-format.md. It must import nothing from Toolcell."""

import base64
import json
import re
from hashlib import sha256

from cryptography.hazmat.primitives.serialization import load_pem_public_key


class Bad(Exception):
    """Its arguments are the chain and the sequence of the first bad entry."""


def fields(data):
    """The top-level fields of a protobuf message, by number."""
    found, at = {}, 0

    def varint():
        nonlocal at
        value = shift = 0
        while True:
            byte, at = data[at], at + 1
            value, shift = value | (byte & 127) << shift, shift + 7
            if byte < 128:
                return value

    while at < len(data):
        number, wire_type = divmod(varint(), 8)
        if wire_type == 0:
            found[number] = varint()
        else:
            size = varint() if wire_type == 2 else {1: 8, 5: 4}[wire_type]
            found[number], at = data[at : at + size], at + size
    return found


def verify(export: str, outside: str, public_keys: str) -> int:
    """Returns the number of entries."""
    blocks = re.findall("-----BEGIN.*?END PUBLIC KEY-----", public_keys, re.DOTALL)
    loaded = [load_pem_public_key(block.encode()) for block in blocks]
    keys = {sha256(key.public_bytes_raw()).digest()[:8].hex(): key for key in loaded}
    header, *lines, end = map(json.loads, export.splitlines())
    assert (header["type"], header["format"], end["type"]) == ("ledger", 2, "end")

    chains = {}
    for line in lines:
        if line["type"] in ("checkpoint", "file"):
            continue
        hashes = chains.setdefault(line["chain"], [bytes(32)])
        place = line["chain"], len(hashes)
        if line["type"] == "withheld":
            digest = bytes.fromhex(line["digest"])
        else:
            data = base64.b64decode(line["data"])
            digest, entry = sha256(data).digest(), fields(data)
            if (entry[1].decode(), entry[2]) != place:
                raise Bad(*place)
            if (
                "body" in line
                and sha256(base64.b64decode(line["body"]["data"])).digest() != entry[4]
            ):
                raise Bad(*place)
        hashes.append(sha256(hashes[-1] + digest).digest())
        if (line["sequence"], line["hash"]) != (place[1], hashes[-1].hex()):
            raise Bad(*place)

    for line in [*lines, *map(json.loads, outside.splitlines())]:
        if line["type"] != "checkpoint":
            continue
        message = "toolcell-checkpoint-1\n{store}\n{chain}\n{sequence}\n{hash}\n{time}\n{signer}\n"
        keys[line["key"]].verify(bytes.fromhex(line["signature"]), message.format(**line).encode())
        assert line["store"] == header["store"]
        hashes = chains.get(line["chain"], [bytes(32)])
        if line["sequence"] >= len(hashes) or hashes[line["sequence"]].hex() != line["hash"]:
            raise Bad(line["chain"], min(line["sequence"], len(hashes)))

    signed = "".join(f"{line}\n" for line in export.splitlines()[:-1])
    message = f"toolcell-export-2\n{sha256(signed.encode()).hexdigest()}\n{end['time']}\n"
    keys[end["key"]].verify(bytes.fromhex(end["signature"]), message.encode())
    return sum(len(hashes) - 1 for hashes in chains.values())
