"""The caller's tools, each as a function. `dir(tools)` lists them, and `help` describes one."""

import base64
import inspect
import os
from collections.abc import Callable, Generator, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from toolcell_link import MAX_CONNECTIONS, current_link

_Files = Mapping[str, "bytes | str | os.PathLike[str]"] | Iterable["str | os.PathLike[str]"] | None


class CallError(Exception):
    """A call did not end as OK. `outcome` says how it ended, such as "DENIED" or "TOOL_ERROR"."""

    __module__ = "tools"
    outcome = tool = call_id = stdout = stderr = ""
    files: dict[str, bytes]


class Result(dict[str, Any]):
    """A tool's result. What the tool printed, and the files that it made, are attributes."""

    call_id = stdout = stderr = ""
    files: dict[str, bytes]

    # These two let a script await or gather a plain call, which has finished by then.
    __hash__ = object.__hash__  # type: ignore[assignment]

    def __await__(self) -> Generator[None, None, "Result"]:
        yield from ()
        return self


def call(name: str, arguments: Mapping[str, Any] | None = None, files: _Files = None) -> Result:
    """Call a tool by the names in its contract.

    `files` is a list of the script's own files, or maps each path to bytes, text or a Path.
    """
    reply = current_link().ask(op="call", tool=name, arguments=arguments or {}, files=_read(files))
    facts = {key: reply[key] for key in ("call_id", "stdout", "stderr")}
    facts["files"] = {path: base64.b64decode(data) for path, data in reply["files"].items()}
    if reply["outcome"] != "OK":
        error = CallError(f"{name} ended as {reply['outcome']}: {reply['error']}")
        vars(error).update(facts, outcome=reply["outcome"], tool=name)
        raise error
    result = Result(reply["result"])
    vars(result).update(facts)
    return result


def map(
    name: str | Callable[..., Result],
    arguments: Iterable[Mapping[str, Any]],
    return_exceptions: bool = False,
) -> list[Any]:
    """Call a tool once for each dict of arguments, several at a time. Results are in order.

    Every call is made, so that a replay makes the same ones, and then the first CallError is
    raised. With `return_exceptions`, each takes its result's place instead.
    """
    function = _function(name) if isinstance(name, str) else name

    def one(each: Mapping[str, Any]) -> Result | CallError:
        try:
            return function(**each)
        except CallError as error:
            return error

    threads = ThreadPoolExecutor(current_link().ask(op="limits")["max_concurrency"])
    try:
        results = list(threads.map(one, arguments))
    finally:  # An interrupted script must not wait for its calls, or its workspace loses its state.
        threads.shutdown(wait=False, cancel_futures=True)
    for result in results:
        if isinstance(result, CallError) and not return_exceptions:
            raise result
    return results


class _Stub(str):
    """A function's signature and docstring. It prints as source code even inside a list."""

    name: str
    __repr__ = str.__str__


def search(text: str, limit: int = 5) -> list[str]:
    """The signatures and docstrings of the functions that best match some words."""
    found: list[str] = []
    for name, source in current_link().ask(op="search", text=text, limit=limit).items():
        found.append(stub := _Stub(source))
        stub.name = name
    return found


class _Awaitables:
    """`await tools.aio.NAME(...)` calls a tool while other tasks go on."""

    _threads: dict[int, ThreadPoolExecutor] = {}  # noqa: RUF012

    def __getattr__(self, name: str) -> Callable[..., Any]:
        function = globals()[name] if name in ("call", "map", "search") else __getattr__(name)

        async def awaitable(*args: Any, **kwargs: Any) -> Any:
            import asyncio

            threads = self._threads.setdefault(os.getpid(), ThreadPoolExecutor(MAX_CONNECTIONS))
            return await asyncio.wrap_future(threads.submit(function, *args, **kwargs))

        return awaitable


aio = _Awaitables()


def __getattr__(name: str) -> Callable[..., Result]:
    """Any name gives a function, so that it is the runtime that refuses, and records, a call."""
    if name == "__all__":  # For `from tools import *`, which must not replace the built-in `map`.
        return ["CallError", *current_link().ask(op="list")]  # type: ignore[return-value]
    if name.startswith("_"):
        raise AttributeError(name)
    return _function(name)


def __dir__() -> list[str]:
    return ["CallError", "aio", "call", "map", "search", *current_link().ask(op="list")]


def _function(name: str) -> Callable[..., Result]:
    link = current_link()
    if name not in link.functions:
        link.functions[name] = _define(**link.ask(op="describe", name=name))
    return link.functions[name]  # type: ignore[no-any-return]


def _define(
    name: str, tool: str, doc: str, returns: str, parameters: list[dict[str, Any]]
) -> Callable[..., Result]:
    """The function checks nothing that the runtime checks, whose errors say more."""
    fields: dict[str, str] = {each["name"]: each["field"] for each in parameters}

    def function(*args: Any, _files: _Files = None, **kwargs: Any) -> Result:
        if len(args) == 1 and isinstance(args[0], Mapping) and not takes_object_first:
            kwargs = {**args[0], **kwargs}
            args = ()
        named = dict(zip(fields, args, strict=False))
        if len(named) < len(args) or named.keys() & kwargs.keys():
            raise TypeError(f"Give the arguments of {name}{signature} by name.")
        arguments = {fields.get(key, key): value for key, value in (named | kwargs).items()}
        # None stands for an argument that is left out, as the signature says.
        return call(
            tool, {k: v for k, v in arguments.items() if v is not None or k not in unset}, _files
        )

    unset = {each["field"] for each in parameters if _is_left_out_by_none(each)}
    takes_object_first = any(
        p["annotation"].startswith(("{", "dict", "Any")) for p in parameters[:1]
    )
    signature = inspect.Signature(list(_parameters(parameters)), return_annotation=_Stub(returns))
    function.__name__ = function.__qualname__ = name
    function.__doc__ = doc
    vars(function)["__signature__"] = signature
    return function


def _is_left_out_by_none(parameter: dict[str, Any]) -> bool:
    takes_null = {"None", "Any"} & set(parameter["annotation"].split(" | "))
    return not parameter["required"] and not takes_null


def _parameters(described: list[dict[str, Any]]) -> Iterable[inspect.Parameter]:
    for each in described:
        yield inspect.Parameter(
            each["name"],
            inspect.Parameter.POSITIONAL_OR_KEYWORD,
            default=inspect.Parameter.empty if each["required"] else each["default"],
            annotation=_Stub(each["annotation"]),
        )


def _read(files: _Files) -> dict[str, bytes]:
    if isinstance(files, (str, os.PathLike)):
        files = [files]
    if not isinstance(files, Mapping):
        return {_sent_as(os.fspath(path)): _content(path) for path in files or ()}
    return {
        path: _content(source) if isinstance(source, os.PathLike) else _bytes(source)
        for path, source in files.items()
    }


def _sent_as(path: str) -> str:
    relative = os.path.relpath(path)
    return os.path.basename(path) if relative.startswith("../") else relative


def _content(path: "str | os.PathLike[str]") -> bytes:
    with open(path, "rb") as file:
        return file.read()


def _bytes(content: bytes | str) -> bytes:
    return content.encode() if isinstance(content, str) else content
