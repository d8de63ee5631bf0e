"""Makes the handler of an imported function: it takes one dict of JSON, and returns one."""

from __future__ import annotations

from typing import Any

from ..handlers import CallFailure
from ..interface import BadValue
from . import import_module
from .conversion import Conversion
from .frameworks import Unsupported, declared


def handler_for(name: str) -> Any:
    """`name` is "module:function". Raises CallFailure if it cannot be a tool."""
    module, _, attribute = name.partition(":")
    namespace = vars(import_module(module))
    if not (found := declared(namespace.get(attribute), namespace)):
        raise CallFailure(f"{module} has no function {attribute}. Import it again.")
    function = found.function
    try:
        conversion = Conversion(found)
    except Unsupported as reason:
        raise CallFailure(f"{name} cannot be called: {reason}.") from None

    def handler(arguments: dict[str, Any]) -> Any:
        try:
            positional, keywords = conversion.read(arguments)
        except BadValue as error:
            raise CallFailure(f"The function was not called. {error}.") from None
        result = function(*positional, **keywords)
        is_async = hasattr(result, "__await__") or hasattr(result, "__aiter__")
        return finish(result) if is_async else conversion.write(result)

    async def finish(result: Any) -> Any:
        result = await result if hasattr(result, "__await__") else result
        items = [each async for each in result] if hasattr(result, "__aiter__") else result
        return conversion.write(items)

    vars(handler).update(__wrapped__=function, rehearse=getattr(function, "rehearse", dict))
    return handler
