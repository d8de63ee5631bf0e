"""Runs an agent in the terminal, for `toolcell ask` and `toolcell chat`."""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
import grpc

from toolcell import Client, RpcError
from toolcell.v1 import approvals_pb2 as api
from toolcell.v1.approvals_pb2_grpc import ApprovalsStub
from toolcell_cli.connection import operator_token, runtime_address
from toolcell_cli.options import EXISTING_PATH, FOLDER, option_group
from toolcell_cli.output import CommandError, plain, print_saved
from toolcell_cli.review import print_pending

if TYPE_CHECKING:
    from toolcell_orchestrator import (
        Agent,
        AgentSettings,
        Conversation,
        Event,
        PendingApproval,
        RunResult,
    )

_LINE_CHARS = 200
agent_options = option_group(
    click.option(
        "--model",
        metavar="API:NAME",
        help="The model. API is openai, openai-chat, anthropic, azure, azure-chat, bedrock or "
        "vertex. Default: TOOLCELL_MODEL.",
    ),
    click.option(
        "--base-url",
        metavar="URL",
        help="The URL of the model's API. Default: TOOLCELL_BASE_URL, else the provider's.",
    ),
    click.option(
        "--api-key-env",
        metavar="VARIABLE",
        help="The environment variable that holds the API key. Without this option, no key is "
        "sent to --base-url.",
    ),
    click.option("--agent", "name", metavar="NAME", help="Use [agents.NAME] from toolcell.toml."),
    click.option("--tools", metavar="A,B", help="The tools to offer. Default: all."),
    click.option(
        "--code-mode",
        is_flag=True,
        help="Have the model call its tools from Python scripts, with run_script.",
    ),
    click.option("--instructions", metavar="TEXT", help="Replace the system prompt."),
    click.option(
        "--conversation", metavar="ID", help="Start or continue this stored conversation."
    ),
    click.option(
        "--file",
        "files",
        multiple=True,
        type=EXISTING_PATH,
        help="Give the agent this file or folder. Can be repeated.",
    ),
    click.option(
        "--save",
        type=FOLDER,
        help="Save the files that the agent makes in this folder. Existing files are kept.",
    ),
    click.option(
        "--workspace",
        is_flag=True,
        help="Keep state between calls, in a workspace for run_python. With files or a "
        "conversation, there is a workspace anyway.",
    ),
    click.option("--react", is_flag=True, help="Use text for tool calls, if the model has none."),
    click.option(
        "--max-turns", type=int, metavar="N", help="The most turns per question. Default: 25."
    ),
    click.option("--context-tokens", type=int, metavar="N", help="The model's context window."),
    click.option("--no-stream", is_flag=True, help="Do not stream the model's replies."),
)


@contextmanager
def open_session(
    name: str | None,
    tools: str | None,
    code_mode: bool,
    workspace: bool,
    react: bool,
    no_stream: bool,
    save: Path | None,
    **settings: Any,
) -> Iterator["Session"]:
    from toolcell.telemetry import reporting
    from toolcell_orchestrator import Agent, ConversationError, ModelError
    from toolcell_orchestrator.core.settings import RUN_SCRIPT, agent_settings, named_settings

    if save:
        _check_writable(save)
    if tools is not None:
        settings["tools"] = [tool.strip() for tool in tools.split(",") if tool.strip()]
    settings["code_mode"] = code_mode or None
    settings["workspace"] = (RUN_SCRIPT if code_mode else "run_python") if workspace else None
    settings["react"] = react or None
    settings["stream"] = False if no_stream else None
    if name:
        checked = named_settings(name, **settings)
    else:
        settings["base_url"] = settings["base_url"] or os.environ.get("TOOLCELL_BASE_URL") or None
        checked = agent_settings(settings, "toolcell")
    try:
        with (
            _runtime_without_keys(checked) as address,
            reporting(address, "toolcell-orchestrator"),
            Agent(checked, address=address) as agent,
        ):
            yield Session(agent, address, save)
    except (ConversationError, ModelError) as error:
        raise CommandError(str(error)) from None


def _check_writable(folder: Path) -> None:
    """Before the run, whose files would be lost if they could not be saved."""
    nearest = next(each for each in (folder, *folder.absolute().parents) if os.path.lexists(each))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        raise CommandError(f"Cannot save files in {folder}: {nearest} is not a writable folder.")


@contextmanager
def _runtime_without_keys(settings: "AgentSettings") -> Iterator[str]:
    """A runtime started for this command must not inherit a key that `api_key_env` names."""
    keys = {name: os.environ.pop(name) for name in settings.key_variables & os.environ.keys()}
    with ExitStack() as stack:
        try:
            address = stack.enter_context(runtime_address())
        finally:
            os.environ.update(keys)
        yield address


class Session:
    """Prints an agent's runs as they happen, and asks the user about calls that need approval."""

    def __init__(self, agent: "Agent", address: str, save: Path | None) -> None:
        self.agent, self._address, self._save = agent, address, save
        self.saved_paths: dict[str, str | None] = {}
        """Where each of the last answer's files was saved. None without --save."""
        self._mid_line = False

    def answer(
        self,
        prompt: str | None,
        conversation: "Conversation | str | None",
        files: Sequence[Path] = (),
        *,
        quiet: bool = False,
    ) -> "RunResult[Any]":
        """Runs until the model answers, or until the user postpones an approval."""
        # A pipe gets only the final answer, since streamed text may be from a turn that is retried.
        live = sys.stdout.isatty() and not quiet
        self.saved_paths = {}
        while True:
            result = self._stream_run(prompt, conversation, files, live)
            self._save_files(result)
            if not (
                result.pending and sys.stdin.isatty() and self._ask_for_approvals(result.pending)
            ):
                break
            prompt, files, conversation = None, (), conversation or result.conversation_id
        already_printed = live and result.turns and result.stop_reason != "REFUSED"
        if result.text and not (already_printed or quiet):
            click.echo(plain(result.text))
        return result

    def _stream_run(
        self,
        prompt: str | None,
        conversation: "Conversation | str | None",
        files: Sequence[Path],
        live: bool,
    ) -> "RunResult[Any]":
        from toolcell_orchestrator import RunResult, TextDelta

        try:
            with closing(
                self.agent.stream(prompt, conversation=conversation, files=files)
            ) as events:
                for event in events:
                    if isinstance(event, RunResult):
                        return event
                    if not isinstance(event, TextDelta):
                        self._print_event(event)
                    elif live and event.text and event.agent == self.agent.settings.name:
                        click.echo(plain(event.text), nl=False)
                        self._mid_line = not event.text.endswith("\n")
        finally:
            self._end_line()
        raise AssertionError("A stream ends with its result.")

    def _save_files(self, result: "RunResult[Any]") -> None:
        places = result.save_files(self._save) if self._save else {}
        saved = {path: str(places[path]) if places else None for path in result.files}
        self.saved_paths |= saved
        print_saved(saved)
        for path in result.omitted_files:
            click.echo(
                plain(f"File {path}: too large to return, or could not be fetched"), err=True
            )

    def _end_line(self) -> None:
        if self._mid_line:
            click.echo()
        self._mid_line = False

    def _print_event(self, event: "Event") -> None:
        from toolcell_orchestrator import Compacted, Retrying, ToolFinished, ToolStarted
        from toolcell_orchestrator.core.truncation import truncate_text

        match event:
            case ToolStarted():
                line, colour = f"→ {event.tool} {event.arguments}", "cyan"
            case ToolFinished():
                line = f"← {event.tool} {event.text}"
                colour = "green" if event.outcome == "OK" else "red"
            case Retrying():
                line, colour = f"! {event.reason}; asking {event.model} again", "yellow"
            case Compacted():
                line, colour = "· Earlier turns were summarised.", "yellow"
            case _:
                return
        speaker = "" if event.agent == self.agent.settings.name else f"  [{event.agent}] "
        self._end_line()
        line = plain(truncate_text(line, _LINE_CHARS)).replace("\n", " ")
        click.secho(speaker + line, fg=colour, err=True)

    def _ask_for_approvals(self, waiting: list["PendingApproval"]) -> bool:
        """Asks the user to approve or deny each call. Returns whether all were decided.

        It uses a separate client, so that the agent never holds the approver's token.
        """
        with Client(self._address, token=operator_token()) as operator:
            approvals = operator.service(ApprovalsStub)
            for call_id in (pending.call_id for pending in waiting):
                try:
                    print_pending(
                        approvals.GetApproval(api.GetApprovalRequest(call_id=call_id)).call
                    )
                    _discard_typed_ahead()
                    choices = click.Choice(["yes", "no", "later", "y", "n"], case_sensitive=False)
                    question = "Run this call? (yes, no, later)"
                    choice = click.prompt(
                        question, "later", type=choices, show_choices=False, err=True
                    )
                    if choice == "later":
                        return False
                    if choice in ("yes", "y"):
                        approvals.ApproveCall(api.ApproveCallRequest(call_id=call_id))
                    else:
                        approvals.DenyCall(api.DenyCallRequest(call_id=call_id))
                except click.Abort:
                    # Ctrl-C and Ctrl-D decide nothing, and the user is told how to go on.
                    click.echo(err=True)
                    return False
                except RpcError as error:
                    # Someone else has decided in the meantime.
                    if error.code is not grpc.StatusCode.FAILED_PRECONDITION:
                        click.echo(f"You cannot decide on this call: {plain(str(error))}", err=True)
                        return False
        return True


def _discard_typed_ahead() -> None:
    """Keeps keys pressed before the call was shown from counting as an answer."""
    import termios

    termios.tcflush(sys.stdin, termios.TCIFLUSH)


def print_stop_reason(result: "RunResult[Any]", resume_with: str) -> None:
    lines = [f"Stopped: {result.detail}"]
    lines += (f"  toolcell approvals approve {pending.call_id}" for pending in result.pending)
    if result.pending:
        lines.append(f"Then go on with {resume_with}")
    click.echo(plain("\n".join(lines)), err=True)
