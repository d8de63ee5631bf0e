"""What a slip in [store] would otherwise allow."""

import pytest
from pydantic import ValidationError

from tests.store.calls import run
from toolcell_runtime.core.errors import SetupError
from toolcell_runtime.store import StoreConfig, keys


def test_a_relative_path_in_a_url_file_does_not_depend_on_the_current_folder(tmp_path):
    (tmp_path / "url").write_text("sqlite:///data/calls.db\n")
    driver = StoreConfig(url_file=tmp_path / "url").driver(tmp_path / "home")
    assert driver.path == tmp_path / "data/calls.db"


async def test_a_key_counts_as_retired_only_once_it_is_gone(site):
    async with site.open() as store:
        intent = await run(store)
    [old] = store.database.keys.keys
    keys.rotate_body_key(site.home / "keys")
    with pytest.raises(ValidationError, match="retired_body_keys"):
        site.config(retired_body_keys=[old[:-1]])
    with pytest.raises(SetupError, match="still on line 2"):
        async with site.open(retired_body_keys=[old]):
            pass
    file = site.home / "keys/body.keys"
    file.write_text(file.read_text().split()[0])
    async with site.open(retired_body_keys=[old.upper()]) as store:
        assert (await store.ledger.get(intent.call_id)).erased


@pytest.mark.parametrize("name", ["toolcell.db", "keys/body.keys", "keys/../keys/signing.pem"])
async def test_checkpoints_are_never_appended_to_the_stores_own_files(name, sqlite_site):
    with pytest.raises(SetupError, match="own files"):
        async with sqlite_site.open(checkpoint_file=sqlite_site.home / name):
            pass
    async with sqlite_site.open(checkpoint_file=sqlite_site.home / "keys/checkpoints.jsonl"):
        pass


async def test_a_lost_signing_key_is_not_replaced_silently(site, caplog):
    async with site.open():
        assert not caplog.records
    (site.home / "keys/signing.pem").unlink()
    async with site.open():
        assert "a new signing key is made" in caplog.text
