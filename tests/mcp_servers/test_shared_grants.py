import tomllib

import pytest

from toolcell_runtime.app.config import Config
from toolcell_runtime.app.restrictions import restrictions

SETTINGS = tomllib.loads("""
[servers.web]
hosts = ["example.com:443"]
requires_approval = true

[grants]
web_read = { server = "web", requires_approval = false }
web_post = { server = "web" }
web_other = {}
""")


def test_a_grant_takes_the_keys_that_it_leaves_out_from_its_server():
    grants = Config.model_validate(SETTINGS).grants
    assert {name: (grant.hosts, grant.requires_approval) for name, grant in grants.items()} == {
        "web_read": (("example.com:443",), False),
        "web_post": (("example.com:443",), True),
        "web_other": ((), None),
    }


def test_a_misspelt_server_is_an_error():
    with pytest.raises(ValueError, match=r"\[servers\.wbe\], which is missing"):
        Config.model_validate(SETTINGS | {"grants": {"web_post": {"server": "wbe"}}})


def test_a_servers_approval_counts_as_a_restriction():
    assert restrictions(SETTINGS) == {"servers.web.requires_approval": True}
