"""A handler gets the types that it names, or is not called."""

import random
from datetime import UTC, datetime, timedelta

import pytest

from toolcell_images.guest.handlers import CallFailure

pytestmark = pytest.mark.slow  # Each test compiles a contract.

TIME, SPAN = "google.protobuf.Timestamp", "google.protobuf.Duration"
STRUCT, VALUE = "google.protobuf.Struct", "google.protobuf.Value"
ID = "12345678-1234-5678-1234-567812345678"
ITEM = {"kind": "a", "wait": "1.500s"}
WAIT = "timedelta(seconds=1.5)"

# The field's type, the annotation, what is sent, and what the handler must get.
CONVERTED = [
    (TIME, "datetime", "2026-01-02T03:04:05.5+01:00", "datetime(2026,1,2,2,4,5,500000,UTC)"),
    (TIME, "str", "2026-01-02T03:04:05Z", "'2026-01-02T03:04:05Z'"),
    (SPAN, "Optional[timedelta]", "-0.25s", "timedelta(seconds=-0.25)"),
    ("google.type.Date", "date", {"year": 2026, "month": 1, "day": 2}, "date(2026, 1, 2)"),
    ("google.type.TimeOfDay", "time", {"hours": 9}, "time(9)"),
    ("google.type.Decimal", "Decimal", {"value": "1.10"}, "Decimal('1.10')"),
    ("string", "date", "2026-01-02", "date(2026, 1, 2)"),
    ("string", "Decimal", "1.10", "Decimal('1.10')"),
    ("string", "'UUID | None'", ID, f"UUID('{ID}')"),
    ("string", "Path", "a/b", "Path('a/b')"),
    ("string", "Unit", "nmi", "Unit.SEA_MILES"),
    ("string", "int | str", "3", "'3'"),
    ("string", "date | UUID", ID, f"UUID('{ID}')"),
    ("string", "HttpUrl", "https://a.example/", "HttpUrl('https://a.example/')"),
    ("double", "Decimal", 0.1, "Decimal('0.1')"),
    ("double", "int", 2, "2"),
    ("int64", "float", 2, "2.0"),
    ("int32", "Annotated[int, Field(gt=1)]", 2, "2"),
    ("bytes", "bytes | None", "AP8=", "b'\\0\\xff'"),
    ("Unit", "Unit", "UNIT_SEA_MILES", "Unit.SEA_MILES"),
    ("Speed", "Speed", "SLOW", "Speed.SLOW"),
    ("Unit", "Literal['miles', 'sea-miles']", "UNIT_SEA_MILES", "'sea-miles'"),
    ("Item", "Data", ITEM, f"Data('a', 7, {WAIT})"),
    ("Item", "Model", ITEM, f"Model(kind='a', wait={WAIT})"),
    ("Item", "Row", ITEM, f"Row('a', 7, {WAIT})"),
    ("Item", "Keys", ITEM, f"dict(kind='a', wait={WAIT})"),
    ("Item", "dict[str, Any]", ITEM, repr(ITEM)),
    ("Node", "Node", {"children": [{"name": "b"}]}, "Node('', [Node('b')])"),
    ("Node", "Tree", {"children": [{}]}, "Tree(name='', children=[Tree(name='')])"),
    ("Tags", "Page[Path]", {"values": ["a"]}, "Page([Path('a')])"),
    ("Speed", "Literal['slow'] | Literal['fast']", "FAST", "'fast'"),
    (VALUE, "JsonValue", {"a": [True, None]}, "{'a': [True, None]}"),
    ("Tags", "list[Path] | None", {"values": ["a"]}, "[Path('a')]"),
    ("repeated Item", "Sequence[Model]", [ITEM], f"[Model(kind='a', wait={WAIT})]"),
    ("repeated Unit", "set[Unit]", ["UNIT_MILES"], "{Unit.MILES}"),
    ("repeated double", "tuple[int, Decimal]", [1, 2.5], "(1, Decimal('2.5'))"),
    ("repeated bytes", "object", ["AA=="], "[b'\\0']"),
    ("repeated string", "RootModel[list[Path]]", ["a"], "RootModel[list[Path]]([Path('a')])"),
    ("map<int32, Item>", "dict[int, Data]", {"3": {}}, "{3: Data('')}"),
    ("map<bool, string>", "Mapping[bool, str]", {"false": "a"}, "{False: 'a'}"),
    ("map<int32, string>", "dict", {"3": "a"}, "{'3': 'a'}"),
    (STRUCT, "Data", ITEM, f"Data('a', 7, {WAIT})"),
    (STRUCT, "Model", {"kind": "a", "wait": "PT1.5S"}, f"Model(kind='a', wait={WAIT})"),
    (STRUCT, "dict[str, list[date]]", {"a": ["2026-01-02"]}, "{'a': [date(2026, 1, 2)]}"),
    (VALUE, "int | list[Decimal] | None", [1], "[Decimal(1)]"),
    (VALUE, "int | None", None, "None"),
]


def receiver(serve, field, parameter):
    source = f"got = []\ndef run({parameter}): got.append(x)"
    return serve(f"{field} x = 1;", "", source)


@pytest.mark.parametrize(("field", "hint", "sent", "expected"), CONVERTED)
def test_a_parameter_gets_the_type_that_it_names(serve, field, hint, sent, expected):
    call = receiver(serve, field, f"x: {hint}")
    call(x=sent)
    assert repr(call.module.got) == repr([eval(expected, vars(call.module))])


@pytest.mark.parametrize(
    ("field", "hint", "good", "bad", "message"),
    [
        ("string", "UUID", ID, "hush", "x: is not a valid UUID"),
        ("string", "Literal['a']", "a", "hush", "x: is not one of 'a'"),
        (VALUE, "int", 1, True, "x: is not a valid int"),
        ("double", "int", 2, 2.5, "x: is not a valid int"),
        ("int64", "float", 2**53, 2**53 + 1, "x: is not a valid float"),
        ("int32", "Annotated[int, Field(gt=1)]", 2, 1, "x: Input should be greater than 1"),
        ("repeated Item", "list[Model]", [{}], [{}, {"count": 0}], r"x\[1\].count: Input should"),
        ("repeated int32", "tuple[int, int]", [1, 2], [1], "x: has 1 items"),
        (STRUCT, "Data", {"kind": "a"}, {}, "x.kind: is required"),
        (STRUCT, "Model", {"kind": "a"}, {"kind": "a", "cuont": 1}, "x.cuont: Model has no such"),
        (STRUCT, "dict[str, int]", {"a": 1}, {"a": None}, "x.a: is not a valid int"),
    ],
)
def test_a_value_that_cannot_cross_never_reaches_the_handler(
    serve, field, hint, good, bad, message
):
    call = receiver(serve, field, f"x: {hint}")
    with pytest.raises(CallFailure, match=f"The handler was not called. {message}") as caught:
        call(x=bad)
    assert "hush" not in str(caught.value)
    assert not call.module.got
    call(x=good)
    assert len(call.module.got) == 1


@pytest.mark.parametrize(
    ("field", "hint", "message"),
    [
        ("int32", "str", "an int cannot be passed as str"),
        (TIME, "date", "a timestamp cannot be passed as date"),
        ("string", "list[str]", "a string cannot be passed as list"),
        ("repeated string", "list[Data]", "a string cannot be passed as Data"),
        ("Unit", "Literal['miles']", "has nothing for UNIT_SEA_MILES"),
        ("Unit", "Speed", "has nothing for UNIT_MILES"),
        ("Node", "Model", "Model does not take the field `children`"),
        ("string", "'Missing'", "cannot be evaluated"),
    ],
)
def test_an_annotation_that_no_value_could_fit_stops_the_tool_loading(serve, field, hint, message):
    with pytest.raises(CallFailure, match=message):
        receiver(serve, field, f"x: {hint}")


@pytest.mark.parametrize(
    ("field", "parameter", "default", "zero"),
    [
        ("double", "x=0.2", "0.2", 0.0),
        ("bool", "x=True", "True", False),
        ("string", "*, x='EUR'", "'EUR'", ""),
        ("int32", "x=None, /", "None", 0),
        ("int32", "x: int = Field(5, lt=9)", "5", 0),
        ("bytes", "x=b'a'", "b'a'", ""),
        ("Speed", "x: Speed = Speed.FAST", "Speed.FAST", "SLOW"),
    ],
)
def test_a_default_is_used_or_the_tool_does_not_load(serve, field, parameter, default, zero):
    with pytest.raises(CallFailure, match=r"default for `x`.*Mark the field `optional`"):
        receiver(serve, field, parameter)
    call = receiver(serve, f"optional {field}", parameter)
    call()
    call(x=zero)
    left_out, given = call.module.got
    assert left_out == eval(default, vars(call.module)) != given


@pytest.mark.parametrize(
    ("field", "parameter"),
    [
        ("double", "x=0"),
        ("string", "x: str = ''"),
        ("Speed", "x: Speed = Speed.SLOW"),
        ("repeated string", "x=()"),
        ("repeated string", "x=None"),
    ],
)
def test_a_default_that_is_the_zero_needs_no_optional(serve, field, parameter):
    call = receiver(serve, field, parameter)
    call()
    assert call.module.got in ([0], [""], [[]], [call.module.Speed.SLOW])


def test_a_lost_default_is_found_in_a_list_and_at_depth(serve):
    with pytest.raises(CallFailure, match="message of its own"):
        receiver(serve, "repeated string", "x=('a',)")
    for base, decorator in [("BaseModel", ""), ("", "@dataclass")]:
        source = f"{decorator}\nclass N({base}):\n name: str = 'top'\n children: Any = None\n"
        with pytest.raises(CallFailure, match=r"N has a default for `name`.*`optional`"):
            serve("repeated Node x = 1;", "", source + "def run(x: list[N]): pass")


def test_names_must_match_unless_a_decorator_may_supply_them(serve):
    fields = "double amount = 1;", "double total = 1;"
    with pytest.raises(CallFailure, match=r"run\(\) needs `net`.*The nearest is `amount`"):
        serve(*fields, "def run(net): return net")
    source = """
    import functools
    def with_rate(function):
        return functools.wraps(function)(lambda **fields: function(rate=2, **fields))
    @with_rate
    async def run(amount: Decimal, rate): return amount * rate + Decimal("0.1")
    """
    assert serve(*fields, source)(amount=0.1) == {"total": 0.3}


def test_a_model_keeps_its_aliases_and_validators(serve):
    source = """
    class Order(BaseModel, strict=True):
        day: date = Field(alias="kind")
        count: int | None = Field(None, alias="howMany")
        wait: timedelta | None = None

        @field_validator("day", mode="before")
        @classmethod
        def european(cls, text): return datetime.strptime(text, "%d/%m/%Y").date()

    def run(x: Order): return f"{x.day} {x.count}"
    """
    call = serve("Item x = 1;", "string text = 1;", source)
    assert call(x={"kind": "02/01/2026", "count": 3}) == {"text": "2026-01-02 3"}


def test_a_union_of_classes_is_chosen_by_the_value(serve):
    source = """
    class Counted(BaseModel):
        kind: Literal["counted"]
        count: int
    @dataclass
    class Timed:
        kind: Literal["timed"]
        wait: timedelta
    def run(x: Counted | Timed): return type(x).__name__
    """
    call = serve("Item x = 1;", "string text = 1;", source)
    assert call(x={"kind": "counted", "count": 1}) == {"text": "Counted"}
    assert call(x={"kind": "timed", "wait": "1s"}) == {"text": "Timed"}
    with pytest.raises(CallFailure, match="not called"):
        call(x={"kind": "timed", "wait": "1s", "count": 1})


def test_a_name_imported_only_for_type_checking_is_found(serve):
    source = "del Decimal\ndef run(x: 'list[Decimal]'): return repr(x)"
    call = serve("repeated string x = 1;", "string text = 1;", source)
    assert call(x=["1.0"]) == {"text": "[Decimal('1.0')]"}


def test_times_and_durations_come_back_as_they_went(serve):
    fields = f"{TIME} at = 1; {SPAN} wait = 2;"
    source = "got = []\ndef run(at: datetime, wait: timedelta): got[:] = at, wait; return locals()"
    call, chance = serve(fields, fields, source), random.Random(1)
    for _ in range(300):
        at = datetime(1, 1, 1, tzinfo=UTC) + timedelta(microseconds=chance.randrange(3 * 10**17))
        microseconds = chance.choice([-1, 1]) * chance.randrange(10 ** chance.randrange(1, 18))
        whole, fraction = divmod(abs(microseconds), 10**6)
        first = call(at=at.isoformat(), wait=f"{'-' * (microseconds < 0)}{whole}.{fraction:06}s")
        assert call.module.got == [at, timedelta(microseconds=microseconds)]
        assert call(**first) == first
        assert call.module.got == [at, timedelta(microseconds=microseconds)]
