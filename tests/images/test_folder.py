import io
import os
import tarfile

import pytest

from toolcell.v1.tool_pb2 import ToolOptions
from toolcell_runtime.core.errors import SetupError
from toolcell_runtime.images.recipe import BASE, MAX_BUNDLE_BYTES, read_bundle, read_recipe

HANDLER = ToolOptions(handler="tool:run")


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "tool/lib").mkdir(parents=True)
    (tmp_path / "tool/tool.py").write_text("code")
    (tmp_path / "tool/lib/data.txt").write_text("data")
    (tmp_path / "secret").write_text("secret")
    return tmp_path / "tool"


def contents(folder):
    with tarfile.open(fileobj=io.BytesIO(read_bundle(folder))) as archive:
        return {member.name: archive.extractfile(member).read() for member in archive}


def test_a_bundle_depends_on_content_and_not_on_times(folder):
    before = read_bundle(folder)
    os.utime(folder / "tool.py", (1, 1))
    assert read_bundle(folder) == before
    (folder / "tool.py").write_text("other")
    assert read_bundle(folder) != before


def test_settings_history_and_environments_stay_on_the_host(folder):
    for name in (".env", ".netrc", "toolcell.toml", ".git/config", "venv/pyvenv.cfg", "lib/.env"):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("private")
    assert contents(folder) == {"tool.py": b"code", "lib/data.txt": b"data"}


def test_links_inside_the_folder_are_followed(folder):
    (folder / "alias.py").symlink_to("tool.py")
    (folder / "again").symlink_to(folder / "lib")
    assert contents(folder)["alias.py"] == b"code"
    assert contents(folder)["again/data.txt"] == b"data"


@pytest.mark.parametrize("target", ["../secret", "..", "lib/../../secret", "../tool-twin"])
def test_a_link_out_of_the_folder_is_refused(folder, target):
    (folder / "way").symlink_to(target)
    with pytest.raises(SetupError, match="way is a link that leads out"):
        read_bundle(folder)


@pytest.mark.parametrize("name", ["requirements.txt", "Dockerfile", ".dockerignore"])
def test_a_recipe_file_that_links_out_is_refused(folder, name):
    (folder / name).symlink_to("../secret")
    with pytest.raises(SetupError, match="leads out"):
        read_recipe(folder, HANDLER)


def test_a_loop_of_links_is_refused(folder):
    (folder / "lib/up").symlink_to("..")
    with pytest.raises(SetupError, match="loop of links"):
        read_bundle(folder)


def test_a_named_pipe_is_refused_without_waiting(folder):
    os.mkfifo(folder / "pipe")
    with pytest.raises(SetupError, match="pipe is not a regular file"):
        read_bundle(folder)


def test_a_bundle_may_fill_its_limit_and_no_more(folder):
    (folder / "big").write_bytes(bytes(MAX_BUNDLE_BYTES - 8))
    assert len(contents(folder)["big"]) == MAX_BUNDLE_BYTES - 8
    os.truncate(folder / "big", 2**40)
    with pytest.raises(SetupError, match="passes 16 MiB at big"):
        read_bundle(folder)


def test_requirements_with_only_comments_need_no_build(folder):
    (folder / "requirements.txt").write_text("# none yet\n\n")
    assert read_recipe(folder, HANDLER) == BASE


def test_a_file_as_windows_saves_it_gives_the_same_recipe(folder):
    (folder / "requirements.txt").write_text("httpx==0.28.1\nsix\n")
    clean = read_recipe(folder, HANDLER)
    (folder / "requirements.txt").unlink()
    (folder / "Requirements.TXT").write_bytes(b"\xef\xbb\xbfSix \r\n\r\nHTTPX == 0.28.1\r\n")
    assert read_recipe(folder, HANDLER) == clean != BASE
    (folder / "Requirements.TXT").write_text("six", encoding="utf-16")
    with pytest.raises(SetupError, match="Save it as UTF-8"):
        read_recipe(folder, HANDLER)


def test_an_image_is_stale_only_when_what_it_copies_changes(folder):
    def key_after(name, text):
        (folder / name).write_text(text)
        return read_recipe(folder, HANDLER).source_key

    assert key_after("Dockerfile", "FROM x\nRUN true") == key_after("tool.py", "new")
    assert key_after("Dockerfile", "FROM x\nCOPY . /") != key_after("tool.py", "newer")
    ignoring = key_after(".dockerignore", "*.py\nlib\n!lib/data.txt")
    assert ignoring == key_after("tool.py", "newest") == key_after("lib/other", "x")
    assert ignoring != key_after("lib/data.txt", "changed")
