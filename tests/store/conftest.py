import asyncio
import secrets
import shutil

import pytest

from tests.postgres import postgres
from tests.store.calls import Site
from toolcell_runtime.store import lifecycle
from toolcell_runtime.store.drivers import Sqlite, driver_for
from toolcell_runtime.store.migrations import upgrade


@pytest.fixture(autouse=True)
def no_background_upkeep(request):
    """A store does its upkeep when a test calls for it, so that no timer decides a result."""
    with pytest.MonkeyPatch.context() as patch:
        for job in "TIDY", "KEYS", "SPANS", "BLOBS":
            patch.setattr(lifecycle, f"_{job}_SECONDS", 86_400)
        if "background_retention" not in request.fixturenames:
            patch.setattr(lifecycle.Store, "_keep_applying_retention", lambda _: asyncio.sleep(0))
        yield


@pytest.fixture
def background_retention():
    """With this, a store begins a round of retention when it opens, as it does outside tests."""


@pytest.fixture(scope="package")
def server():
    with postgres() as server:
        yield server


@pytest.fixture(scope="package")
def migrated_file(tmp_path_factory):
    driver = Sqlite(tmp_path_factory.mktemp("store") / "migrated.db")
    driver.prepare()
    upgrade(driver)
    return driver.path


@pytest.fixture
def sqlite_site(tmp_path, migrated_file):
    shutil.copy(migrated_file, tmp_path / "toolcell.db")
    return Site(tmp_path, f"sqlite:///{tmp_path}/toolcell.db")


@pytest.fixture
def postgres_site(tmp_path, server):
    """A schema of its own, since a database is some 300 files to make and remove."""
    name = f"test_{secrets.token_hex(6)}"
    server.execute(f"CREATE SCHEMA {name}")
    url = f"{server.url()}?options=-csearch_path%3D{name}"
    upgrade(driver_for(url))
    return Site(tmp_path, url)


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.postgres)])
def site(request):
    """An empty store, on each database in turn."""
    return request.getfixturevalue(f"{request.param}_site")


@pytest.fixture
async def store(site):
    async with site.open() as store:
        yield store
