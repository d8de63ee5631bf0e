from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from packaging.requirements import Requirement

from toolcell_runtime.core.errors import SetupError
from toolcell_runtime.images import dockerfiles, requirements
from toolcell_runtime.images.builder import Image

HASH = "sha256:" + "a" * 64


def parse(text):
    return requirements.parse(text, Path("requirements.txt"))


def render(text, network=False, triggers=()):
    def obtain(name):
        return Image(f"id-of-{name}", {}, (), triggers, ())

    return dockerfiles.render(dockerfiles.parse(text, Path("Dockerfile")), obtain, network=network)


def test_names_versions_extras_markers_and_hashes_are_kept():
    text = f"Py_YAML>=6,<7  # why\nhttpx[http2] ; os_name == 'posix'\nsix==1.16 \\\n  --hash={HASH}"
    assert parse(text) == (
        'httpx[http2]; os_name == "posix"',
        "py-yaml<7,>=6",
        f"six==1.16 --hash={HASH}",
    )


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("--index-url https://example.invalid", "pip option"),
        ("-r other.txt", "pip option"),
        ("-e .", "pip option"),
        ("six --no-binary :all:", "pip option"),
        ("six @ https://example.invalid/six.whl", "URL or a path"),
        ("git+https://example.invalid/six", "URL or a path"),
        (".", "URL or a path"),
        ("six.tar.gz", "URL or a path"),
        ("six.zip[extra]", "URL or a path"),
        ("six.zip ; os_name == 'posix'", "URL or a path"),
        ("six===${MODEL_KEY}", "URL or a path"),
        ("six 1.16", "not a requirement"),
        ("six ; " + "(" * 990, "not a requirement"),
    ],
)
@pytest.mark.usefixtures("deep_recursion")
def test_anything_but_a_name_and_version_is_refused_with_its_line(line, cause):
    with pytest.raises(SetupError, match=f"requirements.txt:2: .*{cause}"):
        parse(f"httpx\n{line}\n")


PIECES = [
    "six",
    "==1",
    " ",
    "\n",
    "\\",
    "-r",
    "@",
    "#",
    ";",
    "[",
    "]",
    "os_name",
    "=='a'",
    "\r",
    ".",
]


@given(st.lists(st.sampled_from(PIECES) | st.text(max_size=2)).map("".join))
def test_whatever_is_accepted_is_a_plain_requirement_that_reads_back_the_same(text):
    try:
        lines = parse(text)
    except SetupError as error:
        assert str(error).startswith("requirements.txt:")
        return
    assert not any(Requirement(line).url for line in lines)
    assert parse("\n".join(lines)) == lines


def test_parents_are_pinned_and_lines_joined():
    text = (
        "# syntax\r\nARG V=12\r\nfrom debian:${V} as Make\r\nRUN a \\\r\n# why\r\n  && b\r\n"
        "FROM make\r\nADD --chown=1:1 tool.tar.gz /opt\r\n"
    )
    assert render(text).splitlines() == [
        "ARG V=12",
        "FROM id-of-debian:12 AS make",
        "RUN a   && b",
        "FROM make AS unnamed-3",
        "ADD --chown=1:1 tool.tar.gz /opt",
    ]


@pytest.mark.parametrize(
    "line",
    [
        "ADD http://example.invalid/x /x",
        "a\\\ndd\thttp://example.invalid/x /x",
        "ADD $URL /x",
        'ADD ["http\\u003a//example.invalid/x", "/x"]',
        "ONBUILD ADD http://example.invalid/x /x",
        "ONBUILD --flag ADD http://example.invalid/x /x",
    ],
)
def test_add_fetches_a_url_only_with_the_grant(line):
    with pytest.raises(SetupError, match="build_network"):
        render(f"FROM x\n{line}")
    assert len(render(f"FROM x\n{line}", network=True).splitlines()) == 2


def test_a_parents_trigger_fetches_a_url_only_with_the_grant():
    assert render("FROM x", triggers=("COPY . /app",))
    with pytest.raises(SetupError, match="build_network"):
        render("FROM x", triggers=("ADD http://example.invalid/x /x",))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "starts with FROM"),
        ("FROM x\nRUN <<END\necho hello\nEND", "Dockerfile:3: 'echo hello' is not an instruction"),
        ("FROM x\nRUN a \\", "Dockerfile:2: the last instruction"),
        ("FROM x\n\\\n\\\n ", "Dockerfile:2: the last instruction"),
        ("FROM a b c", "Dockerfile:1: write FROM"),
        ("FROM $UNSET", "not an image's name"),
    ],
)
def test_a_bad_dockerfile_gets_its_cause(text, message):
    with pytest.raises(SetupError, match=message):
        render(text)


WORDS = ["ADD", "RUN", "ONBUILD", "FROM", "ARG", " ", " ", "\n", "\\", "#", "http://a", "x", "\r"]


@given(st.lists(st.sampled_from(WORDS) | st.text(max_size=1)).map("".join))
def test_no_offline_dockerfile_reaches_the_engine_with_a_url_to_add(text):
    try:
        lines = render("FROM x\n" + text).split("\n")[:-1]
    except SetupError:
        return
    assert not any(line.rstrip().endswith("\\") for line in lines)
    assert not any("://" in line for line in lines if line.startswith(("ADD", "ONBUILD ADD")))


def test_an_image_that_is_copied_from_is_pinned_and_a_stage_is_left_alone():
    text = (
        "FROM x AS a\nFROM y\nCOPY --chown=1 --from=z /z /\nCOPY --from=A /a /\nCOPY --from=0 /a /"
    )
    assert render(text).splitlines()[2:] == [
        "COPY --chown=1 --from=id-of-z /z /",
        "COPY --from=A /a /",
        "COPY --from=0 /a /",
    ]
