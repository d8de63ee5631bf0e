import shutil

import pytest

from tests.postgres import postgres
from tests.store.calls import Site
from toolcell_runtime.store.drivers import Sqlite, driver_for
from toolcell_runtime.store.migrations import upgrade


@pytest.fixture(scope="package")
def server():
    with postgres() as server:
        upgrade(driver_for(server.create_database("migrated")))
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
    return Site(tmp_path, server.create_database(template="migrated"))


@pytest.fixture(params=["sqlite", "postgres"])
def site(request):
    """An empty store, on each database in turn."""
    return request.getfixturevalue(f"{request.param}_site")


@pytest.fixture
async def store(site):
    async with site.open() as store:
        yield store
