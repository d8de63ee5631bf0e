"""read_file and list_files, called directly on a temporary folder."""

import contextlib
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st
from toolcell_tool import ToolError

from tests.tools.modules import tool_module

granted = tool_module("files", "granted")
listing = tool_module("files", "listing")
read_file = tool_module("files", "reading").read_file

TREE = ["[id].tsx", "a/b/deep.md", "a/mid.txt", "cafe\u0301.txt", "top.md"]


@pytest.fixture
def docs(tmp_path, monkeypatch):
    monkeypatch.setattr(granted, "ROOT", tmp_path)
    (tmp_path / "docs/a/b").mkdir(parents=True)
    for name in TREE:
        (tmp_path / "docs" / name).touch()
    (tmp_path / "docs/link").symlink_to("a")
    (tmp_path / "docs/out").symlink_to(tmp_path)
    return tmp_path / "docs"


def listed(pattern, **options):
    entries = listing.list_files("docs", pattern=pattern, **options)["entries"]
    return [entry["path"].removeprefix("docs/") for entry in entries]


@pytest.mark.parametrize(
    ("pattern", "found"),
    [
        ("**/*.md", ["a/b/deep.md", "top.md"]),
        ("**/**/*.MD", ["a/b/deep.md", "top.md"]),
        ("a/b/*.md", ["a/b/deep.md"]),
        ("./*.md", ["top.md"]),
        ("*/*.txt", ["a/mid.txt", "link/mid.txt"]),
        ("a/**", ["a/b/", "a/b/deep.md", "a/mid.txt"]),
        ("a/**/*.{md, txt}", ["a/b/deep.md", "a/mid.txt"]),
        ("**/b/", ["a/b/"]),
        ("./[^t]*.t?t", ["cafe\u0301.txt"]),
        ("**/café.*", ["cafe\u0301.txt"]),
        ("**/[id].tsx", ["[id].tsx"]),
        ("out/*", []),
        ("**/*.pdf", []),
    ],
)
@pytest.mark.parametrize("recursive", [False, True])
def test_a_glob_lists_what_it_names(docs, pattern, found, recursive):
    assert listed(pattern, recursive=recursive) == found


def test_a_bare_name_is_looked_for_in_subfolders_only_with_recursive(docs):
    assert listed("*.md") == ["top.md"]
    assert listed("*.md", recursive=True) == ["a/b/deep.md", "top.md"]
    assert listed("*/") == ["a/", "link/"]


@pytest.mark.parametrize(
    "pattern",
    [
        *("docs/*.md", "/docs/*", "../*", "a\\*.md", "**.md", "!*.md", "*.md|*.txt", "*.md,*.txt"),
        *("*.{md", "[a", "^top", "[[:digit:]]*", "{1..3}.md", "{a,b}" * 9),
    ],
)
def test_a_pattern_that_cannot_be_honoured_is_an_error(docs, pattern):
    with pytest.raises(ToolError, match="pattern"):
        listed(pattern)


@given(st.text("ab*?/.,[]{}!^-", max_size=16))
def test_any_pattern_is_matched_or_explained(pattern):
    with contextlib.suppress(ToolError):
        glob = listing.Glob.parse(pattern, recursive=True)
        assert glob.inside("a", is_link=False) or "/" in pattern


def test_a_late_page_examines_only_its_own_entries(docs, monkeypatch):
    for number in range(20):
        (docs / f"a/b/{number:02}").symlink_to("deep.md")
    examined, pages = [], []
    monkeypatch.setattr(listing, "PAGE_ENTRIES", 5)
    monkeypatch.setattr(listing, "stays_inside", lambda path: not examined.append(path.name))
    for offset in range(0, 20, 5):
        pages += listed("a/b/*", offset=offset)
    assert examined == [path[4:] for path in pages] == [f"{number:02}" for number in range(20)]


def test_a_name_that_is_not_utf8_can_be_read_as_it_is_listed(docs):
    (docs / os.fsdecode(b"caf\xe9.csv")).write_text("found")
    assert listed("*.csv") == ["caf\\xe9.csv"]
    assert read_file("docs/caf\\xe9.csv")["text"] == "found"


def read_in_pages(**options):
    page, text = {"next_offset": 0}, ""
    while "next_offset" in page:
        page = read_file("docs/top.md", page["next_offset"], max_bytes=9, **options)
        text += page["text"]
    return text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_a_file_with_a_byte_order_mark_is_text(docs, encoding):
    text = "café 😀\r\n" * 5
    (docs / "top.md").write_bytes(f"\ufeff{text}".encode(encoding))
    assert read_in_pages() == read_in_pages(encoding="cp1252") == text
    assert read_file("docs/top.md", binary=True)["data"] == (docs / "top.md").read_bytes()


@pytest.mark.parametrize(
    ("encoding", "text"),
    [("cp1252", "café;5 €"), ("Shift_JIS", "日本語" * 5), ("UTF-16LE", "plain")],
)
def test_other_text_is_read_once_its_encoding_is_named(docs, encoding, text):
    (docs / "top.md").write_bytes(text.encode(encoding))
    with pytest.raises(ToolError, match="name its encoding"):
        read_in_pages()
    assert read_in_pages(encoding=encoding) == text


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"encoding": "base64"}, "not an encoding"),
        ({"encoding": "utf-16"}, "utf-16-le"),
        ({"encoding": "utf-16-le", "offset": 1}, "inside a character"),
        ({"encoding": "iso-2022-jp", "max_bytes": 8}, "in pages"),
        ({"offset": 11}, "past the end"),
    ],
)
def test_a_read_that_would_be_wrong_is_an_error(docs, options, cause):
    (docs / "top.md").write_text("0123456789")
    assert read_file("docs/top.md", offset=10)["text"] == ""
    with pytest.raises(ToolError, match=cause):
        read_file("docs/top.md", **options)
