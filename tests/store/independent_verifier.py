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
    """An export or an archive. Returns the number of entries."""
    return _verify(export, outside, public_keys)[0]


def verify_together(files: list[str], outside: str, public_keys: str) -> int:
    """Every archive in order, and then perhaps an export. Returns the number of entries."""
    total, summary, ends = 0, None, {}
    for text in files:
        header, *_, last = map(json.loads, text.splitlines())
        count, cuts, its_ends = _verify(text, outside, public_keys)
        assert (header.get("follows"), cuts) == (summary, ends)
        total, summary, ends = total + count, last, its_ends
    return total


def _verify(export, outside, public_keys):
    """Returns the number of entries, and each chain's sequence and hash at its cut and its end."""
    blocks = re.findall("-----BEGIN.*?END PUBLIC KEY-----", public_keys, re.DOTALL)
    loaded = [load_pem_public_key(block.encode()) for block in blocks]
    keys = {sha256(key.public_bytes_raw()).digest()[:8].hex(): key for key in loaded}
    header, *lines, end = map(json.loads, export.splitlines())
    is_archive = "archive" in header
    assert header["type"] == "ledger" and header["format"] in (2, 3)
    assert end["type"] == ("archive" if is_archive else "end")

    def check_signature(line, *parts):
        message = "".join(f"{part}\n" for part in parts)
        keys[line["key"]].verify(bytes.fromhex(line["signature"]), message.encode())

    def check_summary(line):
        names = "store", "number", "before", "entries", "digest", "remains", "time"
        check_signature(line, "toolcell-archive-1", *(line[name] for name in names))
        assert line["store"] == header["store"]

    cuts = {c["chain"]: (c["sequence"], c["hash"]) for c in lines if c["type"] == "cut"}
    remains = [f"{chain} {sequence} {hash_}\n" for chain, (sequence, hash_) in cuts.items()]
    hashes = {(chain, sequence): hash_ for chain, (sequence, hash_) in cuts.items()}
    ends, start = dict(cuts), (0, bytes(32).hex())
    for line in lines:
        if line["type"] not in ("entry", "withheld"):
            continue
        chain, (last, previous) = line["chain"], ends.get(line["chain"], start)
        is_kept = line["sequence"] <= cuts.get(chain, start)[0] == last
        place = chain, line["sequence"] if is_kept else last + 1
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
        if is_kept:
            remains.append(f"{chain} {place[1]} {line['hash']} {digest.hex()}\n")
            continue
        hashes[place] = sha256(bytes.fromhex(previous) + digest).hexdigest()
        ends[chain] = place[1], hashes[place]
        if (line["sequence"], line["hash"]) != ends[chain]:
            raise Bad(*place)

    if cuts:
        check_summary(header["follows"])
        assert header["follows"]["remains"] == sha256("".join(sorted(remains)).encode()).hexdigest()

    for line in [*lines, *map(json.loads, outside.splitlines())]:
        if line["type"] != "checkpoint":
            continue
        names = "store", "chain", "sequence", "hash", "time", "signer"
        check_signature(line, "toolcell-checkpoint-1", *(line[name] for name in names))
        assert line["store"] == header["store"]
        chain, sequence = line["chain"], line["sequence"]
        last = ends.get(chain, start)[0]
        if line["signer"] == "00" and last > sequence:
            raise Bad(chain, sequence + 1)
        if sequence < cuts.get(chain, start)[0] or (is_archive and sequence > last):
            continue
        if hashes.get((chain, sequence)) != line["hash"]:
            raise Bad(chain, min(sequence, last + 1))

    signed = "".join(f"{line}\n" for line in export.splitlines()[:-1])
    digest = sha256(signed.encode()).hexdigest()
    if is_archive:
        check_summary(end)
        assert (end["digest"], end["number"]) == (digest, header["archive"])
    else:
        check_signature(end, "toolcell-export-2", digest, end["time"])
    return len(hashes) - len(cuts), cuts, ends
