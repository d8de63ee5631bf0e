import pytest

from tests.identity.company import company
from tests.identity.issuer import issuing


@pytest.fixture(scope="module")
def issuer():
    with issuing() as running:
        yield running


@pytest.fixture(scope="module")
def rt(issuer, tmp_path_factory):
    with company(tmp_path_factory.mktemp("company"), issuer.url) as site:
        yield site
