"""An operator hears of a certificate's end before it comes, and of a runtime that is not there."""

from datetime import UTC, datetime, timedelta

import pytest
import trustme

from tests.credentials.test_credentials import metric
from tests.harness import eventually, free_port, serving
from toolcell_runtime.credentials.expiry import Expiry
from toolcell_runtime.policy.config import Server
from toolcell_runtime.server.ports import Ports

HOUR, DAY = 3600, 86_400
CONFIG = """
sandbox.warm = 0
telemetry.prometheus_port = {metrics}
server = {{ listen = "127.0.0.1:{port}", certificate = "server.pem", key = "server.pem" }}
"""


def issue(path, days):
    end = datetime.now(UTC).replace(microsecond=0) + timedelta(days=days)
    leaf = trustme.CA().issue_cert("127.0.0.1", not_after=end)
    leaf.private_key_and_cert_chain_pem.write_to_path(path)
    return end.timestamp()


@pytest.mark.parametrize(
    ("lifetime", "left", "said"),
    [
        (90 * DAY, 15 * DAY, None),
        (90 * DAY, 13 * DAY, "expires"),
        (DAY, DAY, "expires"),
        (HOUR, HOUR / 2, None),
        (HOUR, HOUR / 5, "expires"),
        (90 * DAY, -1, "expired"),
    ],
)
def test_a_warning_comes_two_weeks_ahead_or_late_in_a_short_life(lifetime, left, said):
    warning = Expiry("", "It", "Renew it.", 0, lifetime).warning(lifetime - left)
    assert (warning.split()[1] if warning else None) == said


def test_the_first_of_the_client_authorities_to_expire_counts(tmp_path):
    own, ca = tmp_path / "own.pem", tmp_path / "ca.pem"
    ends = {"certificate": issue(own, 90), "client_ca": issue(ca, 2)}
    ca.write_bytes(trustme.CA().cert_pem.bytes() + ca.read_bytes())
    listener = Ports(Server(certificate=own, key=own, client_ca=ca))
    assert {expiry.label: expiry.expires for expiry in listener.expiries()} == ends


def test_status_fails_for_a_certificate_near_its_end_and_for_a_stopped_runtime(tmp_path):
    def gauge():
        return metric(rt, "toolcell_certificate_expiry_timestamp_seconds", setting="certificate")

    end, metrics = issue(tmp_path / "server.pem", 1), free_port()
    with serving(tmp_path, CONFIG.format(port=free_port(), metrics=metrics)) as rt:
        rt.metrics_url = f"http://127.0.0.1:{metrics}/metrics"
        status = rt.cli("status")
        assert status.returncode == 1 and "server.pem expires at" in status.stdout
        assert rt.log().count("server.pem expires at") == 1
        assert gauge() == end

        end = issue(tmp_path / "server.pem", 60)
        eventually(lambda: gauge() == end)
        assert rt.cli("status").returncode == 0

    stopped, preview = rt.cli("status"), rt.cli("status", "--preview")
    assert (stopped.returncode, stopped.stdout) == (1, "")
    assert "No runtime is serving" in stopped.stderr
    assert preview.returncode == 0 and "calculate" in preview.stdout
