"""Saving a sandbox's files on the host, and finding local files to send."""

import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from toolcell.local_files import LocalFiles
from toolcell.requests import Executable
from toolcell.saving import SaveError, save_files


def test_files_keep_their_folders_and_their_executable_bit(tmp_path):
    saved = save_files({"a/b/run.sh": Executable(b"true"), "empty": b""}, tmp_path / "new")
    assert saved == {"a/b/run.sh": tmp_path / "new/a/b/run.sh", "empty": tmp_path / "new/empty"}
    assert [os.access(path, os.X_OK) for path in saved.values()] == [True, False]


def test_nothing_is_overwritten_and_no_link_is_followed(tmp_path):
    out, elsewhere, long = tmp_path / "out", tmp_path / "elsewhere", "é" * 125 + ".txt"
    for folder in (elsewhere, out / "inner", out / ".git"):
        folder.mkdir(parents=True)
    for name in ("mine.txt", "file", long):
        (out / name).write_text("mine")
    (out / "away").symlink_to(elsewhere)
    (out / "near").symlink_to("inner")
    (out / "dangling").symlink_to(elsewhere / "new")
    wanted = {
        "mine.txt": "mine-1.txt",
        "away/a": "away-1/a",
        "away/b": "away-1/b",
        "near/a": "near-1/a",
        "dangling": "dangling-1",
        "file/a": "file-1/a",
        "inner/a": "inner/a",
        ".git/hooks/pre-commit": ".git-1/hooks/pre-commit",
        long: "é" * 124 + "-1.txt",
    }
    saved = save_files(dict.fromkeys(wanted, b"theirs"), out)
    assert saved == {path: out / place for path, place in wanted.items()}
    assert ((out / "mine.txt").read_text(), os.listdir(elsewhere)) == ("mine", [])


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(["a", "..", ".", "", "b\\c"]), min_size=1, max_size=3))
def test_a_path_is_saved_inside_the_folder_or_refused(tmp_path_factory, parts):
    out, path = tmp_path_factory.mktemp("saved") / "out", "/".join(parts)
    if set(parts) <= {"a", "b\\c"}:
        assert save_files({path: b"x"}, out) == {path: out / path}
    else:
        with pytest.raises(SaveError, match="outside"):
            save_files({path: b"x"}, out)
        assert os.listdir(out.parent) == []


def test_a_folder_is_found_with_its_links_and_empty_folders(tmp_path):
    (tmp_path / "repo/refs").mkdir(parents=True)
    (tmp_path / "repo/a.txt").write_text("a")
    (tmp_path / "repo/up").symlink_to("..")
    found = LocalFiles.find(str(tmp_path / "repo"))
    assert found == LocalFiles(
        {"repo/a.txt": tmp_path / "repo/a.txt"}, {"repo/up": ".."}, ["repo/refs"], ["repo/"]
    )


@pytest.mark.parametrize("name", ["", "/etc/x", "../x", "a//b", "a\nb", "\udcff"])
def test_a_name_that_no_workspace_carries_is_refused(name):
    with pytest.raises(ValueError, match=r"relative path|control character"):
        LocalFiles.find({name: b""})


def test_text_and_repeated_names_are_refused_as_ambiguous():
    with pytest.raises(TypeError, match="as bytes, or as a Path"):
        LocalFiles.find({"a.csv": "a,b"})
    with pytest.raises(ValueError, match="same name"):
        LocalFiles.find(["one/a.csv", "two/a.csv"])
