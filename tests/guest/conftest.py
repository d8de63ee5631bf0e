import itertools
import json
import sys
from textwrap import dedent
from types import ModuleType

import pytest

from toolcell_images.guest.handlers import Function
from toolcell_runtime.contracts import load
from toolcell_runtime.contracts.interface import interface_of

PROTO = """
syntax = "proto3";
package test.{name};
import "buf/validate/validate.proto";
import "google/protobuf/duration.proto";
import "google/protobuf/struct.proto";
import "google/protobuf/timestamp.proto";
import "google/type/date.proto";
import "google/type/decimal.proto";
import "google/type/timeofday.proto";
import "toolcell/v1/tool.proto";

service Tool {{
  // Gives an answer that a test can compare.
  rpc Run(Request) returns (Reply) {{
    option (toolcell.v1.tool) = {{name: "{name}" handler: "{handler}"}};
  }}
}}
enum Unit {{ UNIT_UNSPECIFIED = 0; UNIT_MILES = 1; UNIT_SEA_MILES = 2; }}
enum Speed {{ SLOW = 0; FAST = 1; }}
message Item {{
  string kind = 1;
  optional int32 count = 2;
  google.protobuf.Duration wait = 3;
}}
message Node {{ string name = 1; repeated Node children = 2; }}
message Tags {{ repeated string values = 1; }}
message Request {{ {request} }}
message Reply {{ {reply} }}
"""
PRELUDE = """
import enum, typing
from collections import *
from collections.abc import *
from dataclasses import dataclass, field
from datetime import *
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, NotRequired, Optional, TypedDict
from uuid import UUID
from pydantic import BaseModel, Field, HttpUrl, JsonValue, RootModel
from pydantic import computed_field, field_serializer, field_validator

class Unit(enum.Enum):
    MILES = "mi"
    SEA_MILES = "nmi"
class Speed(enum.IntEnum):
    FAST = 0
    SLOW = 1
@dataclass
class Data:
    kind: str
    count: int = 7
    wait: timedelta | None = None
class Model(BaseModel):
    kind: str
    count: int = Field(7, gt=0)
    wait: timedelta | None = None
class Row(NamedTuple):
    kind: str
    count: int = 7
    wait: timedelta | None = None
class Keys(TypedDict):
    kind: str
    count: NotRequired[int]
    wait: "NotRequired[timedelta]"
@dataclass
class Node:
    name: str
    children: "list[Node]" = field(default_factory=list)
class Tree(BaseModel):
    name: str
    children: list["Tree"] = []
T = typing.TypeVar("T")
@dataclass
class Page(typing.Generic[T]):
    values: list[T]
"""
_numbers = itertools.count()


def write_tool(folder, name, request, reply, source, handler="handler:run"):
    folder.mkdir(parents=True)
    proto = PROTO.format(name=name, request=request, reply=reply, handler=handler)
    (folder / f"{name}.proto").write_text(proto)
    (folder / "handler.py").write_text(dedent(source))


@pytest.fixture(scope="session")
def contract_for(tmp_path_factory):
    root = tmp_path_factory.mktemp("handlers")

    def contract_for(request="", reply="", source="", handler="handler:run"):
        name = f"tool{next(_numbers)}"
        write_tool(root / name, name, request, reply, source, handler)
        loaded = load([root / name], root / "cache")
        assert not loaded.problems
        return loaded.contracts[0]

    return contract_for


@pytest.fixture
def serve(contract_for, monkeypatch):
    """Puts a handler between the runtime's two checks, as a sandbox does, but in this process."""

    def serve(request, reply, source):
        contract = contract_for(request, reply)
        module = ModuleType("handler")
        monkeypatch.setitem(sys.modules, "handler", module)
        exec(PRELUDE, vars(module))
        exec(dedent(source), vars(module))
        function = Function("run", module.run, interface_of(contract.request, contract.response))
        function.warm_up()

        def call(**arguments):
            checked = contract.decode_arguments(json.dumps(arguments))
            return contract.check_result(function({"arguments": checked.json})).plain

        call.module = module
        return call

    return serve
