"""Every ending has a name: from what the supervisor or the engine saw, to an outcome. Pure."""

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
    """An END frame. It is the sandbox's word, so it may be anything of the right shape."""

    verdict: int
    hits: int
    reusable: bool
    exit_code: int
    cpu_microseconds: int
    peak_bytes: int
    body: bytes


def of_report(report: EndFrame, limits: Limits, job: Job) -> ExecutionResult:
    hits = report.hits
    if hits & frames.HIT_MEMORY:
        ending = out_of_memory(limits)
    elif hits & frames.HIT_CPU:
        error = f"The tool was stopped at its limit of {limits.cpu_seconds:g} s of CPU time."
        ending = ExecutionResult(OUTCOME_TIMEOUT, error=error, limit="cpu_seconds")
    elif hits & frames.HIT_TIME:
        ending = timeout(job)
    elif hits & frames.HIT_FILES and report.verdict == frames.RETURNED:
        ending = too_many_files(job)
    else:
        ending = _of_verdict(report)
        if hits & frames.HIT_SCRATCH:
            _note(ending, "scratch_mib", f"{limits.scratch_mib:,} MiB of scratch space")
        elif hits & frames.HIT_PROCESSES:
            _note(ending, "processes", f"{limits.processes:,} processes and threads")
        elif hits & frames.HIT_FILES:
            _note(ending, "files", _file_limits(job))
    if report.exit_code >= 0:
        ending.exit_code = report.exit_code
    return ending


def of_death(death: ContainerExit, limits: Limits) -> ExecutionResult:
    if death.out_of_memory:
        return out_of_memory(limits)
    status = "" if death.exit_code is None else f" with status {death.exit_code}"
    return failed(f"The sandbox ended{status} before the tool answered. {death.last_words}".strip())


def failed(error: str) -> ExecutionResult:
    return ExecutionResult(OUTCOME_TOOL_ERROR, error=error)


def garbled(what: str) -> ExecutionResult:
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


def _of_verdict(report: EndFrame) -> ExecutionResult:
    if report.verdict == frames.RETURNED:
        return ExecutionResult(OUTCOME_OK, result=report.body, exit_code=0)
    text = report.body[:_MAX_ERROR_BYTES].decode(errors="replace")
    match report.verdict:
        case frames.FAILED | frames.FAILED_FOR_NOW:
            transient = report.verdict == frames.FAILED_FOR_NOW
            return ExecutionResult(
                OUTCOME_TOOL_ERROR, error=text or "The tool failed.", transient=transient
            )
        case frames.EXITED if report.exit_code:
            return failed(f"The tool exited with status {report.exit_code}.")
        case frames.EXITED:
            return failed("The tool exited before it returned a result.")
        case frames.UNFIT_RESULT:
            return ExecutionResult(
                OUTCOME_INVALID_RESULT, error=text or "The tool's result is not JSON."
            )
        case frames.LARGE_RESULT:
            error = f"The tool's result is over the limit of {MAX_RESULT_BYTES // MIB} MiB."
            return ExecutionResult(OUTCOME_OUTPUT_LIMIT, error=error, limit="result")
    return garbled("an ending that was not asked for")


def _note(ending: ExecutionResult, limit: str, amount: str) -> None:
    ending.limit = ending.limit or limit
    if ending.error:
        ending.error = f"{ending.error.rstrip('.')}. It reached its limit of {amount}."
