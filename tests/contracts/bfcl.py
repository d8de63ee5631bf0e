"""Turns the Berkeley Function Calling Leaderboard's schemas into contracts, for tests alone."""

import json
import os
from pathlib import Path

SCALARS = {"string": "string", "integer": "int64", "float": "double", "boolean": "bool"}
JSON_TYPES = {"dict": "object", "float": "number", "tuple": "array"}
# Cases with an accepted answer that breaks the case's own schema.
BREAK_THEIR_OWN_SCHEMA = {
    "multiple_76": "outside the enum",
    "parallel_152": "null for a number",
    "parallel_multiple_12": "an undeclared parameter",
    "parallel_multiple_21": "a string for a list",
    "parallel_multiple_26": "an undeclared parameter",
    "parallel_multiple_94": "strings for integers",
    "parallel_multiple_143": "outside the enum",
    "parallel_multiple_173": "outside the enum",
    "parallel_multiple_194": "outside the enum",
    "simple_python_149": "lists for strings",
    "simple_python_307": "a boolean for a string",
    "simple_python_358": "outside the enum",
}


def rows(subfolder=""):
    folder = Path(os.environ["CORPORA"], "bfcl", subfolder)
    lines = (line for file in folder.glob("*.json") for line in file.read_text().splitlines())
    return {row["id"]: row for row in map(json.loads, lines)}


def is_list(schema):
    return schema["type"] in ("array", "tuple")


def to_proto(package, name, function):
    messages = []

    def message(body):
        messages.append(f"message M{len(messages)} {{\n{body}}}\n")
        return f"M{len(messages) - 1}"

    def type_of(schema):
        if is_list(schema):  # A list in a list, which protobuf has to wrap.
            return message(field("values", 1, schema, False))
        if "properties" in schema:
            required = schema.get("required", ())
            fields = enumerate(schema["properties"].items(), 1)
            return message("".join(field(k, n, v, k in required) for n, (k, v) in fields))
        untyped = {"dict": "google.protobuf.Struct", "any": "google.protobuf.Value"}
        return (SCALARS | untyped)[schema["type"]]

    def field(name, number, schema, is_required):
        item = schema["items"] if is_list(schema) else schema
        kind = type_of(item)
        rules = "(buf.validate.field)." + ("repeated.items." if is_list(schema) else "")
        options = [f'json_name = "{name}"']
        options += [f"{rules}string.in = {_quoted(choice)}" for choice in item.get("enum", ())]
        options += [f"{rules}{kind}.lte = {item['maximum']}"] if "maximum" in item else []
        # A list has no presence, so `required` would refuse an empty one, which the source allows.
        if is_required and not is_list(schema):
            options.append("(buf.validate.field).required = true")
        label = "repeated" if is_list(schema) else "optional"
        return f"{_comment(schema)}{label} {kind} {name} = {number} [{', '.join(options)}];\n"

    request = type_of(function["parameters"])
    return f"""syntax = "proto3";
package {package};
import "buf/validate/validate.proto";
import "google/protobuf/struct.proto";
import "toolcell/v1/tool.proto";
service Tool {{
{_comment(function)}rpc Call({request}) returns ({request}) {{
option (toolcell.v1.tool) = {{name: "{name}" handler: "handler:run"}};
}}
}}
{"".join(messages)}"""


def _quoted(text):
    return json.dumps(text, ensure_ascii=False)


def _comment(schema):
    return "".join(f"// {line}\n" for line in schema.get("description", "").splitlines())


def to_json_schema(schema):
    """The source's own schema, with its type names mapped."""
    if schema["type"] == "any":
        return {}
    result = {key: schema[key] for key in ("enum", "maximum", "required") if key in schema}
    result["type"] = JSON_TYPES.get(schema["type"], schema["type"])
    if "items" in schema:
        result["items"] = to_json_schema(schema["items"])
    if "properties" in schema:
        result["properties"] = {k: to_json_schema(v) for k, v in schema["properties"].items()}
        result["additionalProperties"] = False
    return result


def answers(truth, schema):
    """Enough answers to use each accepted value of each parameter. "" means left out."""

    def pick(value, schema, turn):
        if isinstance(value, list):
            return [pick(item, schema.get("items", {}), turn) for item in value]
        if not isinstance(value, dict):
            return value
        picked = {}
        for name, options in value.items():
            options = options if isinstance(options, list) else [options]
            if name in schema.get("required", ()):
                options = [option for option in options if option != ""]
            if options and (option := options[turn % len(options)]) != "":
                picked[name] = pick(option, schema.get("properties", {}).get(name, {}), turn)
        return picked

    def widest(value):
        if isinstance(value, dict):
            return max(map(widest, value.values()), default=1)
        return max([1, len(value), *map(widest, value)]) if isinstance(value, list) else 1

    picks = (pick(truth, schema, turn) for turn in range(widest(truth)))
    return list({json.dumps(each): each for each in picks}.values())


def in_contract(value, schema, *, filled, is_item=False):
    """The answer with inner lists wrapped and, if `filled`, an empty list for each one left out."""
    if is_list(schema) and isinstance(value, list):
        items = [in_contract(each, schema["items"], filled=filled, is_item=True) for each in value]
        return {"values": items} if is_item else items
    if "properties" in schema and isinstance(value, dict):
        fields = schema["properties"]
        empty = {name: [] for name in fields if filled and is_list(fields[name])}
        return empty | {
            name: in_contract(item, fields.get(name, {"type": "any"}), filled=filled)
            for name, item in value.items()
        }
    return value
