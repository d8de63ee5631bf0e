"""Compiles a rule's CEL expression, and gives access to its syntax tree."""

from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from google.protobuf import any_pb2, message_factory
from google.protobuf.descriptor_pb2 import FileDescriptorSet

from toolcell_runtime.core.errors import SetupError
from toolcell_runtime.policy.config import Rule
from toolcell_runtime.policy.rules.variables import VARIABLES

if TYPE_CHECKING:
    from cel_expr_python import cel

Expr: TypeAlias = Any
"""A node of the tree: the message Expr in syntax_tree.proto."""


def new_environment(*functions: "cel.FunctionDecl", **variables: "cel.Type") -> "cel.Env":
    """What a rule can use, with any further functions and variables."""
    from cel_expr_python import cel
    from cel_expr_python.ext import ext_strings

    types = {str: cel.Type.STRING, int: cel.Type.INT, float: cel.Type.DOUBLE, bool: cel.Type.BOOL}
    types |= {list: cel.Type.LIST, dict: cel.Type.Map(cel.Type.STRING, cel.Type.DYN)}
    variables["args"] = types[dict]
    variables |= {each.name: types[each.python_type] for each in VARIABLES}
    extensions = [ext_strings.ExtStrings()]
    return cel.NewEnv(variables=variables, extensions=extensions, functions=functions)


def compile_rule(environment: "cel.Env", rule: Rule) -> "cel.Expression":
    try:
        test = environment.compile(rule.when)
    except RuntimeError as error:
        raise SetupError(
            f"The rule {rule.name} has a `when` that is not valid CEL. It can use args, "
            f"{', '.join(each.name for each in VARIABLES)}.\n{error}"
        ) from None
    if test.return_type().name() not in ("BOOL", "DYN"):
        raise SetupError(f"The rule {rule.name} has a `when` that is not true or false.")
    return test


def tree_of(expression: "cel.Expression") -> Expr:
    packed = any_pb2.Any.FromString(expression.serialize())
    return _checked_expression().FromString(packed.value).expr


def edited(
    environment: "cel.Env", expression: "cel.Expression", edit: Callable[[Expr], object]
) -> "cel.Expression":
    """A copy of the expression, with the changes that `edit` makes to its tree."""
    packed = any_pb2.Any.FromString(expression.serialize())
    checked = _checked_expression().FromString(packed.value)
    edit(checked.expr)
    packed.value = checked.SerializeToString()
    return environment.deserialize(packed.SerializeToString())


def kind_of(node: Expr) -> str:
    """Such as "call" for an Expr, or "string" for its constant."""
    return next((field.name for field, _ in node.ListFields() if field.name != "id"), "")


def operands(node: Expr) -> list[Expr]:
    """A call's target, if it is a method, and then its arguments."""
    call = node.call
    return [call.target, *call.args] if call.HasField("target") else list(call.args)


@cache
def _checked_expression() -> Any:
    files = FileDescriptorSet.FromString(Path(__file__).with_name("syntax_tree.binpb").read_bytes())
    return message_factory.GetMessages(files.file)["CheckedExpr"]
