"""Turns what the supervisor or the engine reported into a call's outcome and message. Pure."""

from typing import NamedTuple

from toolcell.v1.call_pb2 import (
    OUTCOME_CANCELLED,
    OUTCOME_INVALID_RESULT,
    OUTCOME_OK,
    OUTCOME_OUT_OF_MEMORY,
    OUTCOME_OUTPUT_LIMIT,
    OUTCOME_TIMEOUT,
    OUTCOME_TOOL_ERROR,
    OUTCOME_UNKNOWN,
)
from toolcell_images.guest import frames
from toolcell_runtime.core.limits import MAX_FILES, MAX_RESULT_BYTES, MIB, Limits
from toolcell_runtime.sandbox.engines.engine import ContainerExit
from toolcell_runtime.sandbox.spec import ExecutionResult, Job

_MAX_ERROR_BYTES = 16 * 1024


class EndFrame(NamedTuple):
    """The fields of an END frame. They come from the sandbox, so any value is possible."""

    verdict: int
    hits: int
    reusable: bool
    exit_code: int
    cpu_microseconds: int
    peak_bytes: int
    body: bytes


def from_end_frame(end: EndFrame, limits: Limits, job: Job) -> ExecutionResult:
    hits = end.hits
    if hits & frames.HIT_MEMORY:
        result = out_of_memory(limits)
    elif hits & frames.HIT_CPU:
        error = f"The tool was stopped at its limit of {limits.cpu_seconds:g} s of CPU time."
        result = ExecutionResult(OUTCOME_TIMEOUT, error=error, limit="cpu_seconds")
    elif hits & frames.HIT_TIME:
        result = timeout(job)
    elif hits & frames.HIT_FILES and end.verdict == frames.RETURNED:
        result = too_many_files(job)
    else:
        result = _from_verdict(end)
        if hits & frames.HIT_SCRATCH:
            _add_limit(result, "scratch_mib", f"{limits.scratch_mib:,} MiB of scratch space")
        elif hits & frames.HIT_PROCESSES:
            _add_limit(result, "processes", f"{limits.processes:,} processes and threads")
        elif hits & frames.HIT_FILES:
            _add_limit(result, "files", _file_limits(job))
    if end.exit_code >= 0:
        result.exit_code = end.exit_code
    return result


def from_exit(exited: ContainerExit, limits: Limits) -> ExecutionResult:
    if exited.out_of_memory:
        return out_of_memory(limits)
    status = "" if exited.exit_code is None else f" with status {exited.exit_code}"
    return failed(
        f"The sandbox ended{status} before the tool answered. {exited.stderr_tail}".strip()
    )


def failed(error: str) -> ExecutionResult:
    return ExecutionResult(OUTCOME_TOOL_ERROR, error=error)


def protocol_error(what: str) -> ExecutionResult:
    return failed(f"The sandbox broke the protocol, and was destroyed: it sent {what}.")


def cancelled(reason: str) -> ExecutionResult:
    return ExecutionResult(OUTCOME_CANCELLED, error=reason)


def unknown(cause: str) -> ExecutionResult:
    return ExecutionResult(
        OUTCOME_UNKNOWN, error=f"{cause} The tool may or may not have done its work."
    )


def timeout(job: Job) -> ExecutionResult:
    error = f"The tool was stopped at its time limit of {job.time_seconds:g} s."
    return ExecutionResult(OUTCOME_TIMEOUT, error=error, limit="time_seconds")


def out_of_memory(limits: Limits) -> ExecutionResult:
    error = f"The tool needed more than its memory limit of {limits.memory_mib:,} MiB."
    return ExecutionResult(OUTCOME_OUT_OF_MEMORY, error=error, limit="memory_mib")


def out_of_workspace_cpu(seconds: float) -> ExecutionResult:
    error = (
        f"The workspace has used up its {seconds:g} s of CPU time, and runs nothing more. "
        "Its files can still be fetched. Open a new one."
    )
    return ExecutionResult(OUTCOME_TIMEOUT, error=error, limit="workspaces.cpu_seconds")


def too_much_output(job: Job) -> ExecutionResult:
    error = f"The tool was stopped at its output limit of {job.output_bytes:,} bytes. Print less."
    return ExecutionResult(OUTCOME_OUTPUT_LIMIT, error=error, limit="output_bytes")


def too_many_files(job: Job) -> ExecutionResult:
    error = (
        f"The tool left more in its work folder than the limit of {_file_limits(job)}, so some "
        "files were not returned. Put files that need not come back in /tmp."
    )
    return ExecutionResult(OUTCOME_OUTPUT_LIMIT, error=error, limit="files")


def _file_limits(job: Job) -> str:
    return f"{MAX_FILES:,} files and {job.files_out.max_bytes // MIB:,} MiB"


def _from_verdict(end: EndFrame) -> ExecutionResult:
    if end.verdict == frames.RETURNED:
        return ExecutionResult(OUTCOME_OK, result=end.body, exit_code=0)
    text = end.body[:_MAX_ERROR_BYTES].decode(errors="replace")
    match end.verdict:
        case frames.FAILED | frames.FAILED_FOR_NOW:
            transient = end.verdict == frames.FAILED_FOR_NOW
            return ExecutionResult(
                OUTCOME_TOOL_ERROR, error=text or "The tool failed.", transient=transient
            )
        case frames.EXITED if end.exit_code:
            error = f"The tool exited with status {end.exit_code}."
            return ExecutionResult(OUTCOME_TOOL_ERROR, error=error, unexplained=True)
        case frames.EXITED:
            return failed("The tool exited before it returned a result.")
        case frames.UNFIT_RESULT:
            return ExecutionResult(
                OUTCOME_INVALID_RESULT, error=text or "The tool's result is not JSON."
            )
        case frames.LARGE_RESULT:
            error = f"The tool's result is over the limit of {MAX_RESULT_BYTES // MIB} MiB."
            return ExecutionResult(OUTCOME_OUTPUT_LIMIT, error=error, limit="result")
    return protocol_error("an END frame with an unexpected verdict")


def _add_limit(result: ExecutionResult, limit: str, amount: str) -> None:
    result.limit = result.limit or limit
    if result.error:
        result.error = f"{result.error.rstrip('.')}. It reached its limit of {amount}."
