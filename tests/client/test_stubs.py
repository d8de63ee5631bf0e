import ast

from hypothesis import given, settings
from hypothesis import strategies as st

from toolcell.stubs import MAX_STUB_CHARS, Function

TEXT = {"type": "string"}


def record(required=None, **fields):
    required = list(fields) if required is None else required
    return {"type": "object", "properties": fields, "required": required}


def stub(arguments, result=None, description="Does it."):
    text = Function.of("act", description, arguments, result or record()).stub()
    [definition] = ast.parse(text).body
    assert len(definition.body) == 1
    return text


def test_a_stub_says_what_a_script_must_know():
    line = record(["sku"], sku=TEXT | {"pattern": "^[A-Z]+$"}, size={"enum": ["S", "L"]})
    arguments = record(
        ["lines", "from"],
        gift={"type": "boolean", "default": False},
        lines={"type": "array", "items": {"$ref": "#/$defs/Line"}, "maxItems": 9},
        **{"from": {"type": ["string", "null"], "description": "Who\n pays."}},
    ) | {"$defs": {"Line": line}}
    total = {"type": "integer", "description": "In cents.", "minimum": 0}
    taxes = {"type": "object", "additionalProperties": {"type": "number"}}
    assert stub(arguments, record(["total"], total=total, taxes=taxes)).splitlines() == [
        "def act(lines: list[{'sku': str, 'size': NotRequired[Literal['S', 'L']]}], "
        "from_: str | None, gift: bool = False)"
        " -> {'total': int, 'taxes': NotRequired[dict[str, float]]}:",
        '    """Does it.',
        "",
        "    lines: (maxItems=9)",
        "    lines[].sku: (pattern='^[A-Z]+$')",
        "    from_: Who pays.",
        '    result.total: In cents."""',
    ]


def test_a_type_that_holds_itself_is_written_once():
    tree = record(name=TEXT, children={"type": "array", "items": {"$ref": "#"}})
    assert stub(tree).startswith("def act(name: str, children: list[dict]) -> dict:")


def test_a_huge_result_is_shortened_before_the_arguments():
    def level(number):
        return record(**{f"f{n}": {"$ref": f"#/$defs/L{number + 1}"} for n in range(20)})

    result = level(0) | {"$defs": {f"L{n}": level(n) for n in range(1, 30)}}
    text = stub(record(query=record(word=TEXT | {"description": "Kept."})), result, "Long. " * 9000)
    assert len(text) <= MAX_STUB_CHARS
    assert "query.word: Kept." in text
    assert "'f19': dict" in text


def test_a_long_list_of_choices_is_sampled():
    text = stub(record(zone=TEXT | {"enum": [f"Zone/{n}" for n in range(600)]}))
    assert "(zone: str)" in text
    assert "zone: One of 600 values, such as 'Zone/0', " in text


_TEXTS = st.text("ab \"\\\n\0é'-", max_size=8)
_SCHEMAS = st.recursive(
    st.booleans()
    | st.sampled_from([TEXT, {}, {"$ref": "#"}, {"$ref": "#/$defs/None"}, {"const": None}])
    | st.builds(lambda text: {"description": text, "enum": [text], "default": text}, _TEXTS),
    lambda inner: (
        st.builds(lambda items: {"type": "array", "items": items}, inner)
        | st.builds(lambda options: {"anyOf": options}, st.lists(inner, max_size=3))
        | st.builds(lambda fields: {"properties": fields}, st.dictionaries(_TEXTS, inner))
    ),
    max_leaves=8,
)


@settings(derandomize=True, deadline=None)
@given(st.dictionaries(_TEXTS, _SCHEMAS, max_size=4), _TEXTS)
def test_any_contract_gives_one_python_function(fields, description):
    schema = {"type": "object", "properties": fields}
    [definition] = ast.parse(stub(schema, schema, description)).body
    assert len({argument.arg for argument in definition.args.args}) == len(fields)
