"""`toolcell explain`: shows what policy would decide for a call."""

import sys

import click

from toolcell.v1 import admin_pb2 as api
from toolcell.v1 import record_pb2
from toolcell.v1.admin_pb2_grpc import AdminStub
from toolcell_cli.operator_api import operator_stub
from toolcell_cli.output import json_option, plain, print_json


@click.command()
@click.argument("tool")
@click.argument("arguments", default="{}")
@click.option("--caller", default="", help="Who would make the call. Default: local.")
@click.option(
    "--group", default="", help="Instead of --caller: someone who signs in with this group."
)
@click.option("--end-user", default="", help="The end user that the caller would name.")
@click.option("--service", default="", help="The service that would act for the caller.")
@json_option
def command(
    tool: str, arguments: str, caller: str, group: str, end_user: str, service: str, as_json: bool
) -> None:
    """Show what policy would decide for a call, and by which rule, without running it.

    ARGUMENTS is a JSON object. The exit status is 0 only if the call would run without approval.
    """
    request = api.ExplainCallRequest(
        tool=tool,
        arguments_json=arguments,
        caller=caller,
        group=group,
        end_user=end_user,
        acting_service=service,
    )
    with operator_stub(AdminStub, sandboxes=True) as stub:
        reply = stub.ExplainCall(request)
    decision = reply.decision
    effect = record_pb2.Effect.Name(decision.effect).removeprefix("EFFECT_").lower()
    answer = {
        "decision": "invalid_arguments" if reply.violations else effect,
        "rule": decision.rule,
        "reason": decision.reason or "\n".join(f"{v.path}: {v.message}" for v in reply.violations),
        "rule_error": reply.rule_error,
    }
    if as_json:
        print_json(answer)
    else:
        click.echo(plain("\n".join(f"{key}: {text}" for key, text in answer.items() if text)))
    sys.exit(0 if decision.effect == record_pb2.EFFECT_ALLOW else 1)
