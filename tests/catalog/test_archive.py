import pytest

from tests.contracts.authoring import proto, write
from toolcell_runtime.catalog.archive import Archive
from toolcell_runtime.catalog.config import Pin
from toolcell_runtime.contracts import load
from toolcell_runtime.core.errors import SetupError
from toolcell_runtime.images.recipe import code_digest


@pytest.mark.parametrize(
    ("name", "edited"), [("tool.proto", proto(comment="Other.")), ("handler.py", "run = print")]
)
def test_a_folder_that_is_edited_while_it_is_copied_is_not_kept(tmp_path, name, edited):
    folder = write(write(tmp_path / "forecast", proto()), "def run(city): ...", "handler.py")
    [contract] = load([folder], tmp_path / "cache").contracts
    pin = Pin(contract=contract.digest, code=code_digest(folder, contract.options), image="base")
    assert Archive(tmp_path / "one").keep(contract, pin).pin == pin

    write(folder, edited, name)
    with pytest.raises(SetupError, match="not those that were accepted"):
        Archive(tmp_path / "two").keep(contract, pin)
