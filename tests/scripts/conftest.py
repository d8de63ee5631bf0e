import textwrap

import pytest

from tests.actions import token_for
from tests.harness import serving
from tests.policy.shop import receiver, write_shop

CONFIG = """
tool_folders = ["shop"]
upstreams.bank = {{ url = "{bank}", methods = ["POST"] }}
sandbox.warm = 0
queue.max_running = 4
scripts.max_calls = 12

[roles]
agent.tools = ["run_script", "run_python", "calculate", "refund"]
wide.tools = ["*"]
slow = {{ tools = ["run_script", "calculate"], calls_per_second = 0.01, burst = 2 }}
refunds = {{ rights = ["approve"], tools = ["refund"] }}

[callers]
helpdesk.role = "agent"
wide.role = "wide"
slow.role = "slow"
omar.role = "refunds"

[grants.refund]
upstreams = ["bank"]
environment.BANK = "TOOLCELL_UPSTREAM_BANK"
pin = false

[[rules]]
name = "not-from-scripts"
tools = ["calculate"]
when = "caller.in_script && args.expression == '13'"
effect = "deny"

[[rules]]
name = "review"
tools = ["refund"]
when = "args.amount > 50"
effect = "require_approval"

[[rules]]
name = "reviewed-scripts"
tools = ["run_script"]
when = "args.code.contains('# review me')"
effect = "require_approval"

[[rules]]
name = "the-rest"
effect = "allow"
"""


@pytest.fixture(scope="module")
def rt(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scripts")
    write_shop(folder)
    with receiver() as bank, serving(folder, CONFIG.format(bank=bank.url)) as rt:
        rt.bank, rt.token = bank, token_for(rt, "helpdesk")
        yield rt


@pytest.fixture
def run(rt):
    def run(code, **options):
        arguments = {"code": textwrap.dedent(code)}
        return rt.client(token=rt.token).call("run_script", arguments, **options)

    return run


@pytest.fixture
def paid(rt):
    """Gives the amounts that have reached the bank during the test."""
    rt.bank.posts.clear()
    return lambda: [post["amount"] for post in rt.bank.posts]
