from pathlib import Path

import pytest

from tests.harness import serving
from tests.installs import uv

CONFIG = """
sandbox.warm = 0

[[rules]]
name = "lucky"
tools = ["calculate"]
when = 'args.expression.contains("777")'
effect = "require_approval"
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A runtime on which any sum with 777 needs approval."""
    with serving(tmp_path_factory.mktemp("site"), CONFIG) as site:
        yield site


@pytest.fixture(scope="session")
def client_wheel(tmp_path_factory):
    """Built by way of the source distribution, which must therefore be whole too."""
    folder = tmp_path_factory.mktemp("wheel")
    uv("build", "--quiet", "--out-dir", folder, Path(__file__).parents[2] / "client")
    return next(folder.glob("*.whl"))
