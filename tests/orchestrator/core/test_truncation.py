"""Truncating JSON and text."""

from hypothesis import given
from hypothesis import strategies as st

from toolcell_orchestrator.core.messages import to_json
from toolcell_orchestrator.core.truncation import truncate_json

JSON = st.recursive(
    st.none() | st.integers() | st.text(max_size=20).map(lambda text: text * 40),
    lambda inner: (
        st.lists(inner, max_size=4).map(lambda items: items * 3)
        | st.dictionaries(st.text(), inner, max_size=4)
    ),
    max_leaves=12,
)


@given(JSON, st.integers(100, 3000))
def test_any_value_is_shortened_to_the_limit(value, limit):
    assert len(to_json(truncate_json(value, limit))) <= limit


def test_shortened_output_keeps_its_first_and_last_lines():
    text = truncate_json({"stderr": "first\n" + "noise\n" * 9999 + "last"}, 400)["stderr"]
    assert text.startswith("first\n")
    assert text.endswith("\nlast")
