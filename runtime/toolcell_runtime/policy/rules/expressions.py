"""Compiles a rule's CEL expression, and gives access to its syntax tree."""

from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, Any, TypeAlias

from google.protobuf import any_pb2, descriptor_pool, message_factory
from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorProto

from toolcell_runtime.core.errors import SetupError
from toolcell_runtime.policy.config import Rule

if TYPE_CHECKING:
    from cel_expr_python import cel

Expr: TypeAlias = Any
"""A node of the tree: the message cel.expr.Expr of the CEL specification."""

# Declared one by one, so that a misspelt one fails when the configuration loads.
TEXT_VARIABLES = ("caller.name", "caller.role", "caller.service", "caller.end_user", "tool.name")

# The CEL library gives the tree only as bytes. These are the fields of it that Toolcell reads, each
# with its number and type. A type in brackets is repeated. Protobuf keeps the other fields as is.
_MESSAGES: dict[str, dict[str, tuple[int, str]]] = {
    "CheckedExpr": {"expr": (4, "Expr")},
    "Expr": {
        "id": (2, "int64"),
        "constant": (3, "Constant"),
        "ident": (4, "Ident"),
        "select": (5, "Select"),
        "call": (6, "Call"),
        "list": (7, "List"),
        "map": (8, "Map"),
        "comprehension": (9, "Comprehension"),
    },
    "Constant": {
        "null": (1, "int32"),
        "bool": (2, "bool"),
        "int": (3, "int64"),
        "uint": (4, "uint64"),
        "double": (5, "double"),
        "string": (6, "string"),
        "bytes": (7, "bytes"),
    },
    "Ident": {"name": (1, "string")},
    "Select": {"operand": (1, "Expr"), "field": (2, "string"), "test_only": (3, "bool")},
    "Call": {"target": (1, "Expr"), "function": (2, "string"), "args": (3, "[Expr]")},
    "List": {"elements": (1, "[Expr]")},
    "Map": {"entries": (2, "[Entry]")},
    "Entry": {"key": (3, "Expr"), "value": (4, "Expr")},
    "Comprehension": {
        "iter_var": (1, "string"),
        "iter_range": (2, "Expr"),
        "accu_var": (3, "string"),
        "accu_init": (4, "Expr"),
        "loop_step": (6, "Expr"),
        "result": (7, "Expr"),
    },
}


def new_environment(*functions: "cel.FunctionDecl", **variables: "cel.Type") -> "cel.Env":
    """What a rule can use, with any further functions and variables."""
    from cel_expr_python import cel
    from cel_expr_python.ext import ext_strings

    variables |= dict.fromkeys(TEXT_VARIABLES, cel.Type.STRING)
    variables["args"] = cel.Type.Map(cel.Type.STRING, cel.Type.DYN)
    extensions = [ext_strings.ExtStrings()]
    return cel.NewEnv(variables=variables, extensions=extensions, functions=functions)


def compile_rule(environment: "cel.Env", rule: Rule) -> "cel.Expression":
    try:
        test = environment.compile(rule.when)
    except RuntimeError as error:
        raise SetupError(
            f"The rule {rule.name} has a `when` that is not valid CEL. It can use args, "
            f"{', '.join(TEXT_VARIABLES)}.\n{error}"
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
    file = FileDescriptorProto(name="cel.proto")
    for message_name, fields in _MESSAGES.items():
        message = file.message_type.add(name=message_name)
        for name, (number, written) in fields.items():
            kind = written.strip("[]")
            field = message.field.add(name=name, number=number)
            field.label = field.LABEL_OPTIONAL if kind == written else field.LABEL_REPEATED
            if kind in _MESSAGES:
                field.type, field.type_name = field.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = FieldDescriptorProto.Type.Value(f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("CheckedExpr"))
