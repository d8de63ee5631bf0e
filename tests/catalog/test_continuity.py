"""An approval covers all that an upstream allows, and not only its URL."""

import json

import pytest

from toolcell.v1 import record_pb2
from toolcell_runtime.catalog.continuity import what_changed
from toolcell_runtime.egress.config import UpstreamConfig
from toolcell_runtime.egress.upstream import Upstream

BANK = {"url": "https://bank.test/v1", "headers": {"X-Key": "{key}"}}
# How release 0.1.0 describes that upstream in a stored tool version.
STORED = {
    "url": "https://bank.test/v1",
    "methods": ["GET", "HEAD"],
    "paths": ["/**"],
    "networks": [],
    "secrets": ["key"],
}


def changes_after(settings):
    secrets = {"key": "k" * 20, "admin": "a" * 20}
    now = Upstream("bank", UpstreamConfig(**BANK | settings), secrets).describe()
    versions = [
        record_pb2.ToolVersion(grant_json=json.dumps({"upstreams": {"bank": upstream}}))
        for upstream in (STORED, now)
    ]
    return what_changed(*versions, "", None, built_in=False)


@pytest.mark.parametrize(
    "settings",
    [
        {"url": "https://bank.test/v2"},
        {"methods": ["GET", "HEAD", "DELETE"]},
        {"paths": ["/accounts/*"]},
        {"operations": ["POST /transfers"]},
        {"networks": ["10.0.0.0/8"]},
        {"allow_encoded_slashes": True},
        {"headers": {"X-Key": "{admin}"}},
    ],
)
def test_a_change_to_an_upstreams_rules_voids_an_approval(settings):
    assert changes_after(settings) == ["granted upstreams"]


@pytest.mark.parametrize("settings", [{}, {"methods": ["HEAD", "GET"]}, {"paths": ["/**"]}])
def test_the_same_rules_keep_an_approval_from_an_earlier_release(settings):
    assert changes_after(settings) == []
