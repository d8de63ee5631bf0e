"""Which files an import copies, when it has drifted, and how it is put in place."""

import tomllib

import pytest

from toolcell_cli import config_editing
from toolcell_cli.add import installing
from toolcell_cli.add.python_sources import find_requirements, find_sources
from toolcell_cli.output import CommandError
from toolcell_runtime.contracts.lint.drift import Signatures


def tree(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return folder


def test_only_what_the_file_uses_is_copied(tmp_path):
    uses = "import os, a.b\nfrom c import d\nopen('.env'), open('t.csv'), open('../up.txt')"
    files = {"f.py": uses, "a/__init__.py": "", "a/b.py": "from . import e", "a/e.py": ""}
    files |= {"c.py": "import f", "t.csv": ""}
    unused = {"unused.py": "", "a/unused.py": "", ".env": "", "key.pem": "", "../up.txt": ""}
    folder = tree(tmp_path / "project", files | unused)
    assert find_sources(folder / "f.py").files.keys() == files.keys()


@pytest.mark.parametrize(
    ("file", "text", "module"),
    [
        ("my-tools.py", "", "my_tools"),
        ("calendar.py", "", "calendar_tools"),
        ("app/sub/f.py", "from ..g import x", "app.sub.f"),
        ("app/f.py", "import app.g", "app.f"),
        ("app/f.py", "import g", "f"),
    ],
)
def test_the_file_gets_a_name_that_it_can_be_imported_by(tmp_path, file, text, module):
    tree(tmp_path, {"app/__init__.py": "", "app/g.py": "", file: text})
    sources = find_sources(tmp_path / file)
    assert sources.module == module
    assert (tmp_path / "app/g.py" in sources.files.values()) == bool(text)


@pytest.mark.parametrize(
    "files",
    [
        {"f.py": '# /// script\r\n# dependencies = [\r\n#   "six",\r\n# ]\r\n# ///\r\n'},
        {"Requirements.TXT": "\ufeff# Mine\r\n\r\nSix  # old\r\n"},
        {"requirements.txt": "six\r\n".encode("utf-16")},
        {"pyproject.toml": '[project]\ndependencies = ["six"]'},
    ],
)
def test_requirements_are_found_where_people_keep_them(tmp_path, files):
    text, _ = find_requirements(tree(tmp_path, {"f.py": ""} | files) / "f.py", None)
    assert text.startswith("six\n# Toolcell")


def test_a_syntax_error_is_named_with_its_line(tmp_path):
    with pytest.raises(CommandError, match=r"g\.py:2 is not valid Python"):
        find_sources(tree(tmp_path, {"f.py": "import g", "g.py": "\ndef"}) / "f.py")


FUNCTION = '''
import types_of as t
LIMIT = 3
def run(item: t.Item, count: int = LIMIT) -> str:
    """Does it."""
    return "a"
def other(x): pass
'''
TYPES = "class Size(Enum):\n  S = 1\nclass Item:\n  size: 'Size'\n  def f(self): return 1\n"


@pytest.mark.parametrize(
    ("old", "new", "drifts"),
    [
        ('return "a"', 'return "b"  # Other work.', False),
        ("other(x)", "other(y)", False),
        ("return 1", "return 2", False),
        ("\n", "\r\n", False),
        ("count: int", "count: float", True),
        ("LIMIT = 3", "LIMIT = 4", True),
        ("Does it", "Undoes it", True),
        ("S = 1", "S = 2", True),
    ],
)
def test_a_signature_changes_only_with_what_the_schema_depends_on(tmp_path, old, new, drifts):
    files = {"f.py": FUNCTION, "types_of.py": TYPES}
    before = Signatures(tree(tmp_path, files)).digest("f:run")
    tree(tmp_path, {name: text.replace(old, new) for name, text in files.items()})
    assert (Signatures(tmp_path).digest("f:run") != before) == drifts


def test_an_edit_keeps_the_rest_of_the_configuration(tmp_path):
    text = '\ufeff# Mine\r\n[grants.a]\r\nhosts = ["h:1"]  # Why\r\n[grants.gone]\r\n[limits]\r\n'
    config = tree(tmp_path, {"toolcell.toml": text}) / "toolcell.toml"
    changes = {"tool_folders": ["t"], "grants": {"a": {"pin": False}, "b": {}, "gone": None}}
    edited = config_editing.edited(config, changes)
    assert "# Mine\r\n" in edited and '["h:1"]  # Why\r\n' in edited
    assert tomllib.loads(edited)["grants"] == {"a": {"hosts": ["h:1"], "pin": False}, "b": {}}


def test_a_file_whose_lines_end_in_carriage_returns_can_be_edited(tmp_path):
    (config := tmp_path / "toolcell.toml").write_bytes(b"# Mine\r[grants.a]\rpin = false\r")
    edited = config_editing.edited(config, {"grants": {"b": {}}})
    assert tomllib.loads(edited) == {"grants": {"a": {"pin": False}, "b": {}}}


@pytest.mark.parametrize("is_first", [True, False])
def test_a_failure_at_the_last_step_undoes_all_the_others(tmp_path, monkeypatch, is_first):
    def contents():
        return {path: path.read_bytes() for path in site.rglob("*") if path.is_file()}

    def install(config):
        secrets = {site / "home/secrets/key": "new"}
        installing.install(new, site / "tools/x", config, {"tool_folders": ["tools/x"]}, secrets)

    monkeypatch.setenv("TOOLCELL_HOME", str(tmp_path / "state"))
    earlier = {} if is_first else {"tools/x/f.py": "old", "home/secrets/key": "old"}
    site, new = (
        tree(tmp_path / "site", {"README": ""} | earlier),
        tree(tmp_path / "new", {"f.py": "new"}),
    )
    before = contents()
    with pytest.raises(OSError):
        install(site / "no-such-folder/toolcell.toml")
    assert contents() == before
    assert (site / "tools").exists() != is_first
    install(site / "toolcell.toml")
    assert (site / "tools/x/f.py").read_text() == "new"
    assert (site / "home/secrets/key").stat().st_mode & 0o777 == 0o600
