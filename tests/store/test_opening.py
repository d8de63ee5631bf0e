import asyncio
import stat
import subprocess
import sys
from pathlib import Path

import pytest
from alembic.script import ScriptDirectory

from tests.store.calls import Site, run
from toolcell_runtime.core.errors import SetupError
from toolcell_runtime.store import StoreConfig, migrations, open_store, schema


def test_the_code_expects_the_newest_migration():
    assert ScriptDirectory(migrations.__path__[0]).get_current_head() == schema.REVISION


def test_the_changelog_names_the_newest_format():
    assert f"` to `{schema.REVISION}`" in (Path(__file__).parents[2] / "CHANGELOG.md").read_text()


@pytest.mark.parametrize("database", ["sqlite", "postgres"])
async def test_several_instances_create_one_store_at_once(database, tmp_path, server):
    site = Site(tmp_path / "new", "" if database == "sqlite" else server.create_database())

    async def use():
        async with site.open() as store:
            await run(store)
            return store.id

    assert len(set(await asyncio.gather(use(), use(), use()))) == 1


async def test_a_store_from_a_newer_release_is_refused(site):
    site.sql("UPDATE toolcell_version SET version_num = '9999'")
    with pytest.raises(SetupError, match="newer Toolcell"):
        async with site.open():
            pass


async def test_a_file_that_is_no_store_is_refused_and_left_alone(tmp_path):
    (tmp_path / "toolcell.db").write_text("notes " * 100)
    with pytest.raises(SetupError, match="not a database"):
        async with open_store(StoreConfig(), tmp_path):
            pass
    assert (tmp_path / "toolcell.db").read_text() == "notes " * 100


async def test_files_are_private_and_hold_no_body_in_the_clear(tmp_path):
    async with open_store(StoreConfig(), tmp_path / "home") as store:
        await run(store, arguments={"code": "swordfish"}, caller="marker")
        paths = list(tmp_path.rglob("*"))
        assert {stat.S_IMODE(path.stat().st_mode) for path in paths} == {0o600, 0o700}
    held = b"".join(path.read_bytes() for path in paths if path.is_file())
    assert b"marker" in held and b"swordfish" not in held


def test_opening_a_current_store_imports_no_migration_or_server_library(sqlite_site):
    script = """if True:
        import asyncio, pathlib, sys
        from toolcell_runtime.store import StoreConfig, open_store
        async def main():
            async with open_store(StoreConfig(), pathlib.Path(sys.argv[1])):
                print(sorted({"alembic", "psycopg", "sqlalchemy", "sqlite3"} & set(sys.modules)))
        asyncio.run(main())
    """
    printed = subprocess.check_output([sys.executable, "-c", script, sqlite_site.home], text=True)
    assert printed == "['sqlite3']\n"


@pytest.mark.parametrize("password", ["hunter2", "hunter2%zz"])
async def test_a_refused_password_is_not_shown(password, tmp_path, server):
    with pytest.raises(SetupError) as raised:
        async with Site(tmp_path, server.url().replace(server.password, password)).open():
            pass
    assert "password" in str(raised.value) and "hunter2" not in str(raised.value)
