"""Reads the signatures of functions, and of classes that stand for a message."""

from __future__ import annotations

import dataclasses
import functools
import importlib
import inspect
import sys
import types
import typing
from typing import Any

from .interface import Mismatch
from .signatures import UNANNOTATED, Parameter, Signature

# Where to find a name that the handler imports only under `if TYPE_CHECKING:`.
_USUAL_MODULES = ("pathlib", "uuid", "decimal", "datetime", "collections.abc", "typing")


def resolve(hint: Any, owner: Any) -> Any:
    """The annotation of a function or a class, with every name in quotes looked up."""
    owner = inspect.unwrap(owner)
    while isinstance(owner, functools.partial):
        owner = inspect.unwrap(owner.func)
    module = sys.modules.get(getattr(owner, "__module__", ""))
    known = getattr(owner, "__globals__", None) or getattr(module, "__dict__", {})
    holder = types.SimpleNamespace(__annotations__={"hint": hint})
    inner = {name: each for name, each in _members(owner).items() if isinstance(each, type)}
    try:
        try:
            return typing.get_type_hints(holder, known, inner, include_extras=True)["hint"]
        except NameError:
            usual: dict[str, Any] = {}
            for each in map(importlib.import_module, _USUAL_MODULES):
                usual |= {
                    name: getattr(each, name) for name in each.__dict__.get("__all__", dir(each))
                }
            return typing.get_type_hints(holder, usual | known, inner, include_extras=True)["hint"]
    except (NameError, AttributeError, SyntaxError, TypeError) as error:
        raise Mismatch(
            f"the annotation {hint!r} cannot be evaluated ({error}). "
            "Import what it names outside `if TYPE_CHECKING:`."
        ) from None


def _members(owner: Any) -> dict[str, Any]:
    return {**vars(owner), owner.__name__: owner} if isinstance(owner, type) else {}


def signature_of_function(name: str, function: Any) -> tuple[Signature, list[Parameter]]:
    """Also gives the parameters that must be passed by position."""
    try:
        declared = inspect.signature(function).parameters.values()
    except ValueError:  # A function written in C need not have one.
        return Signature(name, [], takes_others=True), []
    parameters, positional = [], []
    for each in declared:
        if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            parameters.append(_parameter(each, function))
        if each.kind == each.POSITIONAL_ONLY:
            positional.append(parameters[-1])
    takes_others = any(each.kind == each.VAR_KEYWORD for each in declared)
    return Signature(name, parameters, takes_others=takes_others), positional


def _parameter(declared: inspect.Parameter, function: Any) -> Parameter:
    hint = UNANNOTATED if declared.annotation is declared.empty else declared.annotation
    default = declared.default
    if type(default).__module__ != "pydantic.fields":
        return Parameter(
            declared.name, hint, None if default is declared.empty else lambda: default
        )
    # `limit: int = Field(5, le=9)`: Python would pass the Field itself as the default.
    if default.metadata:
        hint = typing.Annotated[(resolve(hint, function), *default.metadata)]
    parameter = Parameter(declared.name, hint, _default_of(default))
    parameter.fill = parameter.default or parameter.fill
    return parameter


def _default_of(field: Any) -> Any:
    if field.is_required():
        return None
    if getattr(field, "default_factory_takes_validated_data", False):
        return object  # It depends on the other fields, so it equals no zero.
    return functools.partial(field.get_default, call_default_factory=True)


def is_model(cls: Any) -> bool:
    """Whether it is a model of pydantic 2."""
    return hasattr(cls, "model_validate") and hasattr(cls, "model_fields")


def is_typed_dict(cls: Any) -> bool:
    return hasattr(cls, "__required_keys__")


def signature_of_class(cls: Any, fields: typing.Container[str]) -> Signature | None:
    """None unless the class has named attributes. `fields` picks between a name and its alias."""
    if not isinstance(cls, type):
        return None
    if is_model(cls):
        return _signature_of_model(cls, fields)
    is_named_tuple = issubclass(cls, tuple) and hasattr(cls, "_fields")
    is_other_kind = hasattr(cls, "__attrs_attrs__") or hasattr(cls, "__struct_fields__")
    if is_typed_dict(cls):
        parameters = [Parameter(name) for name in cls.__annotations__]
    elif dataclasses.is_dataclass(cls) or is_named_tuple or is_other_kind:
        parameters = [*signature_of_function("", cls)[0].parameters.values()]
    else:
        return None
    for parameter in parameters:
        for base in cls.__mro__:
            annotations = getattr(base, "__annotations__", {})
            inherits = any(annotations is getattr(b, "__annotations__", 0) for b in base.__bases__)
            if parameter.name in annotations and not inherits:
                parameter.hint = resolve(annotations[parameter.name], base)
                break
        if is_typed_dict(cls) and not _is_required_key(cls, parameter):
            parameter.fill = None
        field = getattr(cls, "__dataclass_fields__", {}).get(parameter.name)
        if field and field.default_factory is not dataclasses.MISSING:
            parameter.default = field.default_factory
        elif parameter.default and type(parameter.default()).__name__ in ("_Nothing", "Factory"):
            parameter.default = _factory_of(cls, parameter.name)
    return Signature(cls.__name__, parameters, takes_others=False)


def _factory_of(cls: Any, name: str) -> Any:
    """The default factory of an attribute of attrs or msgspec."""
    if hasattr(cls, "__attrs_attrs__"):
        default = next(each.default for each in cls.__attrs_attrs__ if each.name == name)
        return object if default.takes_self else default.factory
    return inspect.signature(cls).parameters[name].default.factory


def _is_required_key(cls: Any, parameter: Parameter) -> bool:
    # __required_keys__ misses a NotRequired that is in quotes.
    marker = str(typing.get_origin(parameter.hint))
    return parameter.name in cls.__required_keys__ and not marker.endswith(".NotRequired")


def _signature_of_model(cls: Any, fields: typing.Container[str]) -> Signature:
    if cls.model_rebuild(raise_errors=False) is False:
        raise Mismatch(f"{cls.__name__} names a type that is not defined. Import it.")
    parameters = []
    for name, field in cls.model_fields.items():
        choices = getattr(field.validation_alias, "choices", [field.validation_alias])
        aliases = [each for each in choices if isinstance(each, str)]
        given = next((each for each in (name, *aliases) if each in fields), name)
        parameter = Parameter(given, field.annotation, _default_of(field))
        if any(hasattr(each, "func") for each in field.metadata):
            parameter.hint = typing.Annotated[(field.annotation, *field.metadata)]
        by_alias = aliases and cls.model_config.get("validate_by_alias", True)
        parameter.keyword = aliases[0] if by_alias else name
        parameters.append(parameter)
    return Signature(
        cls.__name__, parameters, takes_others=cls.model_config.get("extra") == "allow"
    )
