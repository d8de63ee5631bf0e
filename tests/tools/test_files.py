import base64

import pytest


def test_pages_join_up_without_splitting_a_character(toolkit):
    page, text = {"next_offset": 0}, ""
    while "next_offset" in page:
        arguments = {"path": "docs/guide.md", "offset": page["next_offset"], "max_bytes": 22}
        page = toolkit.call("read_file", arguments).result
        text += page["text"]
    assert text == "é😀" * 10


def test_a_binary_file_is_read_only_as_bytes(toolkit):
    assert "Set binary" in toolkit.call("read_file", {"path": "docs/image.bin"}).error
    call = toolkit.call("read_file", {"path": "docs/image.bin", "binary": True})
    assert base64.b64decode(call.result["data"]) == b"\x89PNG\0"


@pytest.mark.parametrize("path", ["docs/inside", "docs/many/../sub/Notes.MD"])
def test_a_link_or_dots_that_stay_inside_are_followed(toolkit, path):
    assert toolkit.call("read_file", {"path": path}).result["text"] == "notes"


@pytest.mark.parametrize(
    ("tool", "path"),
    [
        ("read_file", "docs/../../etc/passwd"),
        ("read_file", "../etc/passwd"),
        ("read_file", "/etc/passwd"),
        ("read_file", "docs/passwd"),
        ("read_file", "docs/up"),
        ("read_file", "docs/root/etc/passwd"),
        ("list_files", "docs/root"),
        ("list_files", ".."),
    ],
)
def test_there_is_no_way_out_of_a_granted_folder(toolkit, tool, path):
    call = toolkit.call(tool, {"path": path})
    assert call.outcome == "TOOL_ERROR"
    assert "granted folder" in call.error


def test_a_listing_leaves_out_links_that_lead_out(toolkit):
    def paths(**arguments):
        return [entry["path"] for entry in toolkit.call("list_files", arguments).result["entries"]]

    assert paths() == ["docs/", "public/"]
    assert paths(path="docs") == [
        f"docs/{name}" for name in ("guide.md", "image.bin", "inside", "many/", "sub/")
    ]
    assert paths(recursive=True, pattern="*.md") == ["docs/guide.md", "docs/sub/Notes.MD"]


def test_a_long_listing_comes_in_pages(toolkit):
    first = toolkit.call("list_files", {"path": "docs/many"}).result
    rest = toolkit.call("list_files", {"path": "docs/many", "offset": first["next_offset"]}).result
    assert len(first["entries"]) == 1000
    assert rest == {"entries": [{"path": "docs/many/1000", "size": 0}]}


def test_a_glob_and_an_encoding_work_in_the_sandbox(toolkit):
    found = toolkit.call("list_files", {"path": "docs", "pattern": "**/*.md"}).result["entries"]
    assert [entry["path"] for entry in found] == ["docs/guide.md", "docs/sub/Notes.MD"]
    call = toolkit.call("read_file", {"path": "docs/sub/Notes.MD", "encoding": "cp1252"})
    assert call.result["text"] == "notes"


def test_a_folder_that_cannot_be_searched_is_reported(toolkit):
    folder = toolkit.rt.folder / "public/locked"
    folder.mkdir(mode=0o700)
    try:
        call = toolkit.call("list_files", {"path": "public", "pattern": "**/*.md"})
    finally:
        folder.rmdir()
    [entry] = call.result["entries"]
    assert entry["path"] == "public/locked/" and "Permission denied" in entry["problem"]
