"""Converts a function's arguments and its result by its annotations, with pydantic."""

from __future__ import annotations

import collections.abc as abc
import dataclasses
import inspect
import typing
from datetime import timedelta
from inspect import Parameter
from typing import Annotated, Any

import pydantic
import pydantic_core
import typing_extensions
from pydantic.fields import FieldInfo

from .. import fast_json, frames
from ..handlers import CallFailure
from ..interface import JSON, BadValue
from ..results import Results
from .frameworks import Declared, Unsupported, is_dependency, supplier

if typing.TYPE_CHECKING:
    from ..interface import Type

RESULT = "result"
"""The property that holds a result which is not an object."""

_STREAMS = (abc.Iterator, abc.Iterable, abc.Generator, abc.AsyncIterator, abc.AsyncGenerator)
_MAX_LISTED_ERRORS = 5


class Conversion:
    """One function's signature, as a pydantic model of its arguments and a type for its result.

    Raises Unsupported if a parameter cannot be given as JSON.
    """

    def __init__(self, declared: Declared) -> None:
        if declared.problem:
            raise Unsupported(declared.problem)
        self._declared = declared
        self._signature = inspect.signature(declared.function)
        self._namespace = getattr(inspect.unwrap(declared.function), "__globals__", {})
        self._suppliers: dict[str, abc.Callable[[], Any]] = {}
        self._attributes: dict[str, str] = {}
        """The model's attribute for each argument."""
        self._json = _JsonWriter(None, {})
        self.model = self._own_model() if declared.arguments_model else self._new_model()
        self.returned = self._returned()
        self.wraps_result = not _may_be_object(self.returned)

    def read(self, arguments: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        """The positional and keyword arguments to call the function with."""
        try:
            model = self.model.model_validate_json(fast_json.encode(arguments))
        except pydantic.ValidationError as invalid:
            errors = invalid.errors(include_input=False)[:_MAX_LISTED_ERRORS]
            raise BadValue("; ".join(str(BadValue(e["msg"], *e["loc"])) for e in errors)) from None
        values = {name: make() for name, make in self._suppliers.items()}
        for name, attribute in self._attributes.items():
            if (value := getattr(model, attribute)) is not _LEFT_OUT:
                values[name] = value
        positional: list[Any] = []
        parameters = self._signature.parameters.values()
        has_star = any(each.kind is Parameter.VAR_POSITIONAL for each in parameters)
        for each in parameters:
            if each.kind is Parameter.VAR_POSITIONAL:
                positional += values.pop(each.name, ())
            elif each.kind is each.POSITIONAL_ONLY or (
                has_star and each.kind < each.VAR_POSITIONAL
            ):
                positional.append(values.pop(each.name, each.default))
        return positional, values | (model.model_extra or {})

    def write(self, result: Any) -> Any:
        if self._declared.returns_artifact and isinstance(result, tuple):
            result = result[0]
        try:
            value = self._json.write_value(result)
        except BadValue as error:
            problem = f"The function's result is not JSON: {error}."
            raise CallFailure(problem, frames.UNFIT_RESULT) from None
        return {RESULT: value} if self.wraps_result or not isinstance(value, dict) else value

    def _own_model(self) -> Any:
        model = self._declared.arguments_model
        self._attributes = {name: name for name in model.model_fields}
        for each in self._signature.parameters.values():
            if each.name in model.model_fields or each.kind in (
                each.VAR_POSITIONAL,
                each.VAR_KEYWORD,
            ):
                continue
            if make := supplier(self._hint(each)):
                self._suppliers[each.name] = make
            elif each.default is Parameter.empty:
                raise Unsupported(f"only its framework can fill in the parameter `{each.name}`")
        return model

    def _new_model(self) -> Any:
        fields: dict[str, Any] = {}
        others = None

        def add(name: str, hint: Any, default: Any) -> None:
            # A made-up attribute, since a parameter may be named `json`, `copy` or `_id`.
            self._attributes[name] = attribute = f"argument_{len(fields)}"
            field = FieldInfo.from_annotated_attribute(hint, default)
            more: dict[str, Any] = {
                "validation_alias": field.validation_alias or field.alias or name
            }
            notes = [each for each in field.metadata if isinstance(each, str)]
            if notes and not field.description:  # As in Annotated[str, "The city."].
                more["description"] = notes[0]
            fields[attribute] = Annotated[hint, pydantic.Field(**more)], default

        for each in self._signature.parameters.values():
            if each.name in self._declared.hidden and each.default is not each.empty:
                continue
            hint, default = self._hint(each), each.default
            if make := supplier(hint):
                self._suppliers[each.name] = make
            elif is_dependency(default):
                raise Unsupported(f"only its framework can fill in the parameter `{each.name}`")
            elif each.kind is Parameter.VAR_POSITIONAL:
                add(each.name, list[hint], [])  # type: ignore[valid-type]
            elif each.kind is not Parameter.VAR_KEYWORD:
                if default is None or getattr(default, "default", ...) is None:
                    hint = typing.Optional[hint]  # noqa: UP045 (`x: str = None` is common.)
                add(
                    each.name,
                    hint,
                    pydantic_core.PydanticUndefined if default is each.empty else default,
                )
            elif typing.get_origin(hint) is typing.Unpack:
                (keys,) = typing.get_args(hint)
                for name, kind in typing.get_type_hints(keys, include_extras=True).items():
                    mark = typing.get_origin(kind)
                    is_marked = mark in (typing.Required, typing.NotRequired)
                    required = (
                        mark is typing.Required if is_marked else name in keys.__required_keys__
                    )
                    kind = typing.get_args(kind)[0] if is_marked else kind
                    add(name, kind, ... if required else _LEFT_OUT)
            else:
                others = dict[str, hint]  # type: ignore[valid-type]
        base = type(
            "Arguments",
            (pydantic.BaseModel,),
            {
                "__module__": __name__,
                "__annotations__": {"__pydantic_extra__": others} if others else {},
                "model_config": pydantic.ConfigDict(
                    extra="allow" if others else "forbid",
                    val_json_bytes="base64",
                    ser_json_bytes="base64",
                    defer_build=True,
                ),
            },
        )
        model: type[pydantic.BaseModel]
        try:
            model = pydantic.create_model("Arguments", __base__=base, **fields)
            model.model_rebuild(force=True, _types_namespace=self._namespace)
        except (pydantic.PydanticUserError, NameError) as error:
            raise Unsupported(_reason(error)) from None
        return model

    def _hint(self, parameter: Parameter) -> Any:
        try:
            return self._resolved(parameter.annotation)
        except Exception as error:
            raise Unsupported(f"the annotation of `{parameter.name}` fails: {error}") from None

    def _resolved(self, annotation: Any) -> Any:
        if annotation is Parameter.empty:
            return Any
        holder = type("Holder", (), {"__annotations__": {"it": annotation}})
        return typing.get_type_hints(holder, self._namespace, include_extras=True)["it"]

    def _returned(self) -> Any:
        try:
            hint = self._resolved(self._signature.return_annotation)
        except Exception:  # As for a name that is imported only under TYPE_CHECKING.
            return Any
        if (typing.get_origin(hint) or hint) in _STREAMS:
            return list[(*typing.get_args(hint), Any)[0]]  # type: ignore[misc]
        return Any if self._declared.returns_artifact or hint is type(None) else hint


class _LeftOut:
    """The default of a keyword that the function is not given."""

    def __deepcopy__(self, memo: object) -> _LeftOut:
        return self


_LEFT_OUT = _LeftOut()


def _may_be_object(hint: Any) -> bool:
    if typing.get_origin(hint) is Annotated:
        hint = typing.get_args(hint)[0]
    kind = typing.get_origin(hint) or hint
    if kind is Any or dataclasses.is_dataclass(kind) or typing_extensions.is_typeddict(kind):
        return True
    is_record = inspect.isclass(kind) and issubclass(kind, (abc.Mapping, pydantic.BaseModel))
    return is_record and not issubclass(kind, pydantic.RootModel)


def _reason(error: Exception) -> str:
    first = str(error).split(". ")[0].split("\n")[0].rstrip(".")
    kind = first.removeprefix("Unable to generate pydantic-core schema for ")
    return first if kind == first else f"a parameter's type, {kind}, cannot be made from JSON"


class _JsonWriter(Results):
    """Writes any value as JSON, in the form that pydantic's schema for its type describes."""

    def write_value(self, value: Any) -> Any:
        return self._value(JSON, value)

    def _value(self, wire: Type, value: Any) -> Any:
        if value is None or type(value) in (str, int, bool):
            return value
        if isinstance(value, pydantic.BaseModel):
            try:
                return value.model_dump(mode="json", by_alias=True)
            except ValueError:  # It holds bytes that are not text, or a type of the author's.
                value = value.model_dump(by_alias=True)
        if isinstance(value, (timedelta, complex, pydantic.SecretStr)):
            return pydantic_core.to_jsonable_python(value)
        if hasattr(value, "columns") and hasattr(value, "to_dict"):  # A pandas DataFrame.
            is_numbered = value.index.name is None and value.index.dtype.kind == "i"
            value = (value if is_numbered else value.reset_index()).to_dict("records")
        try:
            return super()._value(wire, value)
        except BadValue as error:
            public = {k: v for k, v in getattr(value, "__dict__", {}).items() if k[:1] != "_"}
            if error.path or not public:
                raise
            return super()._value(wire, public)
