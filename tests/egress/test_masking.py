import base64
import html
import itertools
import json
import random
from urllib.parse import quote, quote_plus

import pytest
from hypothesis import given
from hypothesis import strategies as st

from toolcell_runtime.egress.masks import MASK, Masker, Masks
from toolcell_runtime.egress.secrets import MAX_SECRET_BYTES

SECRET = "sk-Zq8/x+Y <é>&'\"\\ 😀~7Kd93mQ0pLr5Tn2Vb6Wc1Xe4Yg8Zh0Aj3Bk?>?>"
MASKS = Masks([SECRET, "second-secret"])
DATA = SECRET.encode()

ENCODED = {
    "plain": DATA,
    "lower case": DATA.lower(),
    "url": quote(SECRET, safe="").encode(),
    "url keeping slashes": quote(SECRET).lower().encode(),
    "url twice": quote(quote(SECRET)).encode(),
    "form": quote_plus(SECRET).encode(),
    "json": json.dumps(SECRET)[1:-1].encode(),
    "json in utf-8": json.dumps(SECRET, ensure_ascii=False)[1:-1].encode(),
    "json twice": json.dumps(json.dumps(SECRET)[1:-1])[1:-1].encode(),
    "php json": json.dumps(SECRET)[1:-1].replace("/", "\\/").encode(),
    "go json": json.dumps(SECRET)[1:-1].replace("<", "\\u003c").encode(),
    "html": html.escape(SECRET).encode(),
    "repr": repr(DATA)[2:-1].encode(),
    "hex": DATA.hex().upper().encode(),
    "spaced hex": DATA.hex(" ").encode(),
    "utf-16": SECRET.encode("utf-16-be")[1:],
}


def streamed(masks, data, cuts):
    masker, edges = Masker(masks), [0, *sorted(cuts), len(data)]
    pieces = [masker.feed(data[a:b]) for a, b in itertools.pairwise(edges)]
    return b"".join(pieces) + masker.flush()


@pytest.mark.parametrize("encoding", ENCODED)
def test_a_secret_is_masked_in_each_encoding_a_byte_at_a_time(encoding):
    data = b"." * 3000 + ENCODED[encoding] + b"." * 3000
    assert streamed(MASKS, data, range(len(data))) == b"." * 3000 + MASK + b"." * 3000


@pytest.mark.parametrize("encode", [base64.b64encode, base64.urlsafe_b64encode, base64.encodebytes])
@pytest.mark.parametrize("offset", [0, 1, 2, 50])
def test_a_secret_is_masked_inside_base64_at_any_offset(encode, offset):
    data = encode(bytes(offset) + DATA + b"tail")
    masked = streamed(MASKS, data, range(len(data)))
    assert MASK in masked
    assert len(masked) < len(data) - len(DATA)


def test_a_secret_of_many_lines_is_masked():
    key = "\n".join(base64.b64encode(bytes([line]) * 48).decode() for line in range(50))
    data = f"key:\n{key}\n{json.dumps(key)}".encode()
    assert streamed(Masks([key]), data, range(0, len(data), 7)) == b'key:\n[secret]\n"[secret]"'


@pytest.mark.slow
def test_the_longest_secrets_are_masked_together():
    secrets = ["".join(random.Random(n).choices('"&<>?~', k=MAX_SECRET_BYTES)) for n in (1, 2)]
    secrets.append(secrets[0][:50])
    assert Masks(secrets).mask(" ".join(secrets).encode()) == b" ".join([MASK] * 3)


PIECES = st.sampled_from([*ENCODED.values(), DATA[:20], b"\n", b"x" * 2040, b"second-secret"])


@given(st.lists(PIECES | st.binary(max_size=9)).map(b"".join), st.lists(st.integers(0, 9000)))
def test_where_a_stream_is_cut_changes_nothing(data, cuts):
    assert streamed(MASKS, data, cuts) == MASKS.mask(data)
    assert DATA not in MASKS.mask(data)


@given(st.binary())
def test_other_data_passes_unchanged(data):
    assert streamed(MASKS, data, [3]) == data


@pytest.mark.parametrize("padding", [b"", b"." * 5000, b"line\n"])
def test_what_is_held_back_tells_nothing_about_a_guess(padding):
    right, wrong = (Masker(MASKS).feed(padding + guess) for guess in (b"sk-Z", b"sk-A"))
    assert right == wrong


def test_whole_lines_are_not_delayed():
    assert Masker(MASKS).feed(b"one\ntwo") == b"one\n"
    assert Masker(Masks([])).feed(b"one\ntwo") == b"one\ntwo"
