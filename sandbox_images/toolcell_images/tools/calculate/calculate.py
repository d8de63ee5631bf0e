"""The calculate tool."""

from arithmetic import Unanswerable, show
from expression import evaluate
from toolcell_tool import ToolError


def calculate(expression: str) -> dict[str, str]:
    try:
        return {"value": show(evaluate(expression))}
    except Unanswerable as error:
        raise ToolError(str(error)) from None
