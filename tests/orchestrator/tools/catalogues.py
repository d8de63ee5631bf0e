"""Large lists of tools, as the runtime would describe them."""

from toolcell import Tool

_VERBS = ("get", "list", "create", "update", "delete")


def tool(name, description="", category="", input_schema=None, **others):
    fields = {"output_schema": {"type": "object"}, "version": "", "method": "", "limits": None}
    fields |= {"read_only": False, "open_world": False} | others
    schema = input_schema or {"type": "object", "properties": {}}
    return Tool(name, description, schema, category=category, **fields)


def by_name(*tools):
    return {each.name: each for each in tools}


def many(count, categories=20):
    """Five tools for each of `thing0`, `thing1` and so on."""
    schema = {"type": "object", "properties": {"id": {"type": "string"}}, "required": ["id"]}
    return by_name(
        *(
            tool(
                f"{_VERBS[n % 5]}_thing{n // 5}",
                f"Use this to {_VERBS[n % 5]} a thing{n // 5} in the company's records.",
                f"department{n % categories}",
                schema,
            )
            for n in range(count)
        )
    )
