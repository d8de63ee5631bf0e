"""What a handler returns becomes its field's type, or is refused by name."""

import pytest

from toolcell_images.guest.handlers import CallFailure
from toolcell_runtime.contracts import Invalid

pytestmark = pytest.mark.slow  # Each test compiles a contract.

STRUCT = "google.protobuf.Struct"
ID = "12345678-1234-5678-1234-567812345678"
ITEM = {"kind": "a", "count": 7, "wait": "90s"}
WAIT = "timedelta(seconds=90)"

# The field's type, what is returned for it, and the result.
CONVERTED = [
    ("string", "'a'", "a"),
    ("string", f"UUID('{ID}')", ID),
    ("string", "Decimal('1.10')", "1.10"),
    ("string", "Decimal('0.00000010')", "0.00000010"),
    ("string", "Path('a/b')", "a/b"),
    ("string", "date(2026, 1, 2)", "2026-01-02"),
    ("string", "'é'.encode()", "é"),
    ("string", "Unit.MILES", "mi"),
    ("string", "HttpUrl('https://a.example/')", "https://a.example/"),
    ("bytes", "bytearray(b'\\0\\xff')", "AP8="),
    ("double", "Decimal('1.10')", 1.1),
    ("int64", "Decimal(2**60 + 1)", 2**60 + 1),
    ("int32", "Speed.SLOW", 1),
    ("bool", "False", False),
    ("Unit", "Unit.SEA_MILES", "UNIT_SEA_MILES"),
    ("Unit", "'miles'", "UNIT_MILES"),
    ("Speed", "Speed.FAST", "FAST"),
    ("google.protobuf.Duration", "timedelta(seconds=-0.5)", "-0.500s"),
    ("google.protobuf.Timestamp", "datetime(2026, 1, 2, tzinfo=UTC)", "2026-01-02T00:00:00Z"),
    ("google.type.Date", "date(2026, 1, 2)", {"year": 2026, "month": 1, "day": 2}),
    ("google.type.Decimal", "Decimal('1.10')", {"value": "1.10"}),
    ("repeated string", "{'b', 'a', 'c'}", ["a", "b", "c"]),
    ("repeated int32", "(n for n in range(2))", [0, 1]),
    ("repeated double", "namedtuple('Point', 'a b')(1, 2)", [1, 2]),
    ("repeated google.protobuf.ListValue", "[Row('a')]", [["a", 7, None]]),
    ("repeated Unit", "enum.Flag('F', 'MILES SEA_MILES')(3)", ["UNIT_MILES", "UNIT_SEA_MILES"]),
    ("repeated Tags", "[['a'], ()]", [{"values": ["a"]}, {"values": []}]),
    ("Item", f"Model(kind='a', wait={WAIT})", ITEM),
    ("repeated Item", f"[Data('a', wait={WAIT}), Row('a', wait={WAIT})]", [ITEM, ITEM]),
    ("Node", "Node('a', [Node('b')])", {"name": "a", "children": [{"name": "b", "children": []}]}),
    ("map<string, int32>", "Counter('xxy')", {"x": 2, "y": 1}),
    ("map<bool, Unit>", "{True: Unit.MILES}", {"true": "UNIT_MILES"}),
    ("map<string, Item>", f"{{date(2026, 1, 2): Row('a', 7, {WAIT})}}", {"2026-01-02": ITEM}),
    (STRUCT, f"{{'a': [Model(kind='a', wait={WAIT}), Decimal('1.10')]}}", {"a": [ITEM, "1.10"]}),
]


@pytest.mark.parametrize(("field", "returned", "expected"), CONVERTED)
def test_a_value_becomes_its_fields_type_named_or_bare(serve, field, returned, expected):
    source = f"def run(bare): return {returned} if bare else dict(x={returned})"
    call = serve("bool bare = 1;", f"{field} x = 1;", source)
    assert call(bare=False) == call(bare=True) == {"x": expected}


@pytest.mark.parametrize("cls", ["Model", "Data", "Row", "Keys"])
def test_a_class_can_be_the_whole_response(serve, cls):
    reply = "string kind = 1; int32 count = 2; google.protobuf.Duration wait = 3;"
    source = f"async def run() -> {cls}: return {cls}(kind='a', count=7, wait={WAIT})"
    assert serve("", reply, source)() == ITEM


def test_a_model_keeps_its_aliases_serializers_and_exclusions(serve):
    source = """
    class Reply(BaseModel):
        rows: list[Row] = Field(serialization_alias="items")
        price: Decimal
        password: str = Field(exclude=True)

        @field_serializer("price")
        def with_currency(self, price): return f"{price} EUR"

        @computed_field
        def total(self) -> int: return len(self.rows)

    def run() -> Reply: return Reply(rows=[Row("a")], price="1.10", password="hush")
    """
    call = serve("", "repeated Item items = 1; string price = 2; int32 total = 3;", source)
    assert call() == {"items": [{"kind": "a", "count": 7}], "price": "1.10 EUR", "total": 1}


def test_an_async_generator_fills_a_list(serve):
    source = "async def run() -> AsyncIterator[str]:\n yield 'a'\n yield 'b'"
    assert serve("", "repeated string x = 1;", source)() == {"x": ["a", "b"]}


@pytest.mark.parametrize(
    ("field", "returned", "message"),
    [
        ("int32", "Decimal('1.00000000000000000001')", "x: the number has a fraction"),
        ("double", "Decimal('1e-400')", "x: the number is too small"),
        ("double", "timedelta(1)", "x: a value of type timedelta cannot be returned as a float"),
        ("string", "b'\\xff'", "x: these bytes are not UTF-8"),
        ("bytes", "'abcd'", "x: a value of type str cannot be returned as bytes"),
        ("Unit", "Speed.SLOW", "x: this Speed is none of UNIT_MILES"),
        ("google.type.Date", "datetime(2026, 1, 2)", "x: a datetime would lose its time"),
        ("google.protobuf.Timestamp", "datetime(2026, 1, 2)", "with an offset"),
        ("repeated string", "'ab'", "expected a list"),
        ("repeated Item", "[dict(kind=object())]", r"x\[0\].kind: a value of type object"),
        ("map<string, int32>", "{1: 1, '1': 2}", "x: two keys are the same"),
        (STRUCT, "(lambda d: d.update(a=d) or d)({})", "it holds itself"),
        ("string", "dict(y='a')", "y: no such field"),
    ],
)
def test_a_value_that_would_change_is_refused(serve, field, returned, message):
    call = serve("", f"{field} x = 1;", f"def run(): return {returned}")
    with pytest.raises((CallFailure, Invalid), match=message):
        call()


@pytest.mark.parametrize("returned", ["None", "dict(x=None)"])
@pytest.mark.parametrize("field", ["double", "bool", "Speed"])
def test_none_never_becomes_a_zero(serve, field, returned):
    source = f"def run(): return {returned}"
    with pytest.raises(CallFailure, match=r"x: None would be read as .*`optional`"):
        serve("", f"{field} x = 1;", source)()
    assert serve("", f"optional {field} x = 1;", source)() == {}


def test_a_forgotten_return_is_not_a_result_of_zeros(serve):
    with pytest.raises(CallFailure, match=r"returned nothing\. x: None would be read as"):
        serve("", "string t = 1; double x = 2;", "def run(): pass")()
    assert serve("", "optional string t = 1; optional double x = 2;", "def run(): pass")() == {}
    assert serve("", "", "def run(): pass")() == {}


def test_a_bare_value_needs_a_response_with_one_field(serve):
    with pytest.raises(CallFailure, match="str cannot be returned as the message"):
        serve("", "string a = 1; string b = 2;", "def run(): return 'a'")()


@pytest.mark.parametrize(
    ("reply", "bad", "good", "message"),
    [
        ("string a = 1; string b = 2;", "str", "dict[str, str]", "exactly one field"),
        ("string kind = 1; int32 count = 2;", "Model", "Keys", "no field for Model.wait"),
        ("repeated Item x = 1;", "list[Node]", "list[Data] | None", "no field for Node.name"),
        ("Unit x = 1;", "Speed", "Unit", "no value for Speed.FAST"),
        ("optional double x = 1;", "datetime", "Decimal", "datetime cannot be returned as a float"),
    ],
)
def test_a_return_annotation_that_cannot_fit_stops_the_tool_loading(
    serve, reply, bad, good, message
):
    with pytest.raises(CallFailure, match=message):
        serve("", reply, f"def run() -> {bad}: pass")
    assert isinstance(serve("", reply, f"def run() -> {good}: return {{}}")(), dict)
