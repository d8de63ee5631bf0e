"""Re-expresses a shape within what a provider's strict mode allows.

Both strict modes close every object, so a map becomes a list of pairs and free-form JSON becomes
text. Text also stands in for recursion (Anthropic) and for nesting past ten levels (OpenAI).
"""

from dataclasses import replace
from functools import cache

from toolcell.v1 import runtime_pb2
from toolcell_runtime.contracts.shapes import (
    AnyJson,
    JsonText,
    ListOf,
    MapOf,
    Record,
    Shape,
    records_in,
)

OPENAI_STRICT = runtime_pb2.DIALECT_OPENAI_STRICT
ANTHROPIC_STRICT = runtime_pb2.DIALECT_ANTHROPIC_STRICT
STRICT = (OPENAI_STRICT, ANTHROPIC_STRICT)

# A record on this level may still hold a map: a list on level nine, of objects on level ten.
_LAST_RECORD_LEVEL = 8


def adapt(root: Record, dialect: int) -> Record:
    if dialect not in STRICT:
        return root
    adapted: dict[tuple[Record, int], Record] = {}
    within = cache(lambda record: set(records_in(record)))

    def record_of(record: Record, level: int) -> Record:
        key = (record, level if dialect == OPENAI_STRICT else 0)
        if key not in adapted:
            adapted[key] = copy = replace(record, fields={})
            for name, field in record.fields.items():
                copy.fields[name] = replace(field, shape=shape_of(field.shape, record, level, 1))
        return adapted[key]

    def shape_of(shape: Shape, owner: Record, level: int, step: int) -> Shape:
        match shape:
            case AnyJson():
                return JsonText(shape)
            case ListOf():
                return replace(shape, item=shape_of(shape.item, owner, level, step + 1))
            case MapOf():
                item = shape_of(shape.item, owner, level, step + 2)
                return replace(shape, item=item, as_pairs=True)
            case Record(expects_others=True):
                return JsonText(shape)
            case Record() if dialect == ANTHROPIC_STRICT:
                return JsonText(shape) if owner in within(shape) else record_of(shape, level)
            case Record():
                earlier = (adapted.get((shape, above)) for above in range(1, level + 1))
                if owner in within(shape) and (loop := next(filter(None, earlier), None)):
                    return loop
                too_deep = level + step > _LAST_RECORD_LEVEL
                return JsonText(shape) if too_deep else record_of(shape, level + step)
        return shape

    return record_of(root, 1)
