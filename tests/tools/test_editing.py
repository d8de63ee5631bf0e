"""view_file, search_files, edit_file and write_file, on real files and without a sandbox."""

import os
import random
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
from toolcell_tool import ToolError

from tests.tools.modules import TOOLS, tool_module
from toolcell_images.guest import layout

with mock.patch.object(sys, "path", [str(TOOLS / "files"), *sys.path]):
    changing = tool_module("../optional/editing", "changing")
    search = tool_module("../optional/editing", "searching").search_files
    view = tool_module("../optional/editing", "viewing").view_file
edit, write = changing.edit_file, changing.write_file
FILE = Path("a.txt")
FORMS = [("", "utf-8"), ("", "cp1252")] + [
    ("\ufeff", name) for name in ("utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be")
]


@pytest.fixture(autouse=True)
def work_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(("mark", "encoding"), FORMS)
def test_a_file_keeps_its_mark_encoding_and_line_endings(mark, encoding, ending):
    def saved(text):
        return (mark + text.replace("\n", ending)).encode(encoding)

    given = {"encoding": "cp1252"} if encoding == "cp1252" else {}
    FILE.write_bytes(saved("café\n\tone\nend"))
    assert view("a.txt", **given)["content"] == "     1\tcafé\n     2\t\tone\n     3\tend\n"
    assert search("one$")["matches"] == "a.txt:2:\tone\n"
    edit("a.txt", "é\n\tone", "è\n\\1\ntwo", **given)
    assert FILE.read_bytes() == saved("cafè\n\\1\ntwo\nend")
    assert write("a.txt", "né\nw\n", **given) == {"created": False}
    assert FILE.read_bytes() == saved("né\nw\n")


def test_an_edit_changes_nothing_outside_the_match_whatever_the_mix_of_endings():
    chance = random.Random(1)
    for _ in range(200):
        before, after = ("".join(chance.choices(["a", "\n", "\r\n", "\f", "."], k=8)) for _ in "12")
        ending = chance.choice(["\n", "\r\n"])
        FILE.write_bytes(f"{before}<{ending}>{after}".encode())
        edit("a.txt", "<\n>", "[\n\n]")
        assert FILE.read_bytes() == f"{before}[{ending * 2}]{after}".encode()


@pytest.mark.parametrize(
    ("data", "old", "new", "encoding", "words"),
    [
        (b"x\ny\nx\n", "x", "z", None, "lines 1 and 3"),
        (b"a\r\nb\nb", "\nb", "z", None, "lines 1 and 2"),
        (b"aaa", "aa", "b", None, "more than once"),
        (b"\tx = 1", "    x = 1", "z", None, "other spaces"),
        (b"x", "     1\tx", "z", None, "line numbers"),
        (b"x", "y", "z", None, "copy the text exactly"),
        (b"x", "x", "x", None, "the same"),
        (b"x\xe9", "x", "z", None, "Give its `encoding`"),
        (b"x\xe9", "x", "売", "cp1252", "has no '売'"),
        (b"x", "x", "z", "klingon", "unknown encoding"),
        (b"x\x87\x90", "x", "z", "cp932", "other parts"),
    ],
)
def test_a_refused_edit_names_the_cause_and_changes_nothing(data, old, new, encoding, words):
    FILE.write_bytes(data)
    with pytest.raises(ToolError, match=words):
        edit("a.txt", old, new, encoding=encoding)
    assert (FILE.read_bytes(), os.listdir()) == (data, ["a.txt"])


def test_an_edit_goes_through_a_link_and_keeps_the_mode():
    assert write("bin/run", "x x\n") == {"created": True}
    os.chmod("bin/run", 0o755)
    FILE.symlink_to("bin/run")
    assert edit("a.txt", "x", "", replace_all=True) == {"replacements": 2, "content": "     1\t \n"}
    assert (FILE.is_symlink(), FILE.stat().st_mode & 0o777) == (True, 0o755)


def test_edits_made_at_the_same_time_are_all_kept():
    olds, news = ([f"<{word}{n}>" for n in range(60)] for word in ("old", "new"))
    FILE.write_text("".join(olds))
    with ProcessPoolExecutor(4) as pool:
        list(pool.map(edit, ["a.txt"] * 60, olds, news))
    assert FILE.read_text() == "".join(news)


def test_pages_cover_a_long_file_once():
    write("a.txt", ("x" * 99 + "\n") * 1200 + "y" * 2005)
    shown, offset = [], 1
    while offset:
        page = view("a.txt", offset)
        shown, offset = shown + page["content"].splitlines(), page["next_offset"]
    assert [int(line.split()[0]) for line in shown] == list(range(1, 1202))
    assert shown[-1].endswith("y[5 more characters]")
    assert view("a.txt", 3, 2)["next_offset"] == 5
    assert "more matches" in search("x")["note"]


def test_replacing_all_gives_each_line_its_own_ending():
    FILE.write_bytes(b"a;b;\r\nc;d;\ne;")
    edit("a.txt", ";", "\n", replace_all=True)
    assert FILE.read_bytes() == b"a\r\nb\r\n\r\nc\nd\n\ne\n"


def test_lines_are_numbered_throughout_a_file_of_many_blocks():
    FILE.write_bytes(b"12\r\n" * 99_999 + b"end")
    assert view("a.txt", 99_999)["content"] == " 99999\t12\n100000\tend\n"
    assert search("[^12]")["matches"] == "a.txt:100000:end\n"


def test_a_file_over_the_size_limit_is_refused():
    FILE.touch()
    for size, words in [(32 * 2**20, "binary"), (32 * 2**20 + 1, "over 32 MiB")]:
        os.truncate(FILE, size)
        with pytest.raises(ToolError, match=words):
            view("a.txt")


def test_what_cannot_be_viewed_says_why():
    os.mkfifo("pipe")
    Path("image").write_bytes(b"\x89PNG\0")
    write("sub/empty", "")
    for path, words in [("pipe", "regular"), ("image", "binary"), ("absent", "No such file")]:
        with pytest.raises(ToolError, match=words):
            view(path)
    assert view("sub/empty")["total_lines"] == 0
    assert view(".")["content"].split()[1::2] == ["image", "pipe", "sub/"]


def test_a_search_skips_what_is_not_source_and_shows_context():
    for path in ("src/a.py", "b.md", ".git/c", "env/pyvenv.cfg", ".github/d"):
        write(path, "1\nTotal\n3\n4\n")
    write("binary", "Total\0")
    os.symlink(".", "loop")
    assert search("Total")["matches"] == "b.md:2:Total\n.github/d:2:Total\nsrc/a.py:2:Total\n"
    found = search("total|3", glob="*.py", ignore_case=True, context=1)["matches"]
    assert found == "src/a.py-1-1\nsrc/a.py:2:Total\nsrc/a.py:3:3\nsrc/a.py-4-4\n"
    assert search("Total", ".git")["matches"] == ".git/c:2:Total\n"
    assert search("total") == {"matches": "", "note": "No line matches."}
    with pytest.raises(ToolError, match="literal"):
        search("f(")


@pytest.mark.parametrize("closed", [layout.CODE, layout.DATA, "/proc"])
def test_the_tools_code_processes_and_granted_folders_are_out_of_reach(closed):
    os.symlink(closed, "link")
    for path in (f"{closed}/a.txt", "link/a.txt"):
        for attempt, *rest in [(view,), (write, "a"), (edit, "a", "b")]:
            with pytest.raises(ToolError, match="only the shell or Python"):
                attempt(path, *rest)
        with pytest.raises(ToolError, match="only the shell or Python"):
            search("a", path)
    assert write("data/a.txt", "a") == {"created": True}
