"""A setting that would be ignored or misread is refused, and its corrected twin loads."""

import pytest

from toolcell_runtime.app import config
from toolcell_runtime.core.errors import SetupError

ROLE = "[roles.r]\nrights = "
CLUSTER = '[sandbox]\nengine = "kubernetes"\n[sandbox.kubernetes]\n'


@pytest.mark.parametrize(
    ("template", "bad", "good", "cause"),
    [
        (ROLE + '["audit"]\n{}', 'tools = ["calculate"]', "", '"audit" covers every tool'),
        (ROLE + '["audit"]\ntools = [{}]', "", '"*"', r'write tools = \["\*"\]'),
        (ROLE + '["operate"]\ntools = ["{}"]', "crm_*", "*", '"operate" covers every tool'),
        (ROLE + '["approve"{}]\ntools = ["refund"]', ', "audit"', "", "covers every tool"),
        (ROLE + '["approve"{}]\ntools = ["refund"]', ', "operate"', "", "covers every tool"),
        (ROLE + '["call", "audit"]\ntools = ["run_shell"{}]', "", ', "*"', "covers every tool"),
        (ROLE + '["{}"]\ntools = ["*"]\nburst = 1', "approve", "call", "limit only the right"),
        (ROLE + '["{}"]\ntools = ["*"]\ncalls_per_second = 1', "audit", "call", "limit only"),
        ("telemetry.prometheus_port = {}", "true", "9464", "prometheus_port: write a number"),
        ("approvals.expire_seconds = {}", "true", "60", "expire_seconds: write a number"),
        ("limits.time_seconds = {}", "true", "1", "time_seconds: write a number"),
        ("queue.max_queued = {}", "false", "0", "max_queued: write a number"),
        ("workspaces.max_per_caller = {}", "false", "0", "max_per_caller: write a number"),
        ("queue.drain_seconds = {}", "inf", "600", "drain_seconds: .* finite"),
        (
            '[sandbox]\n{}\nkubernetes.namespace = "tools"',
            *("", 'engine = "kubernetes"', 'Add engine = "kubernetes"'),
        ),
        (CLUSTER + 'tolerations = [{{ {} = "a", operator = "Exists" }}]', "keys", "key", "'key'"),
        (
            '[approvals]\nwebhook_secret_env = "SECRET"\n{}',
            *("", 'webhook_env = "URL"', "needs `webhook`"),
        ),
    ],
)
def test_a_setting_that_would_not_do_what_it_says_is_refused(tmp_path, template, bad, good, cause):
    path = tmp_path / "toolcell.toml"
    path.write_text(template.format(bad))
    with pytest.raises(SetupError, match=cause):
        config.load(path)
    path.write_text(template.format(good))
    assert config.load(path).model_fields_set
