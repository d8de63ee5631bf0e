"""Providers' wordings for an optional field that they do not accept."""

import pytest

from toolcell_orchestrator.models.quirks import fixed_request, quirks_named_by

REQUEST = {"model": "m", "tools": [], "stream_options": {}, "parallel_tool_calls": False}


@pytest.mark.parametrize(
    ("refusal", "dropped"),
    [
        ('json: unknown field "stream_options"', {"stream_options"}),
        ("stream_options is not allowed", {"stream_options"}),
        ("parallel_tool_calls=False is not supported on this backend.", {"parallel_tool_calls"}),
        ("bedrock does not support parameters: ['parallel_tool_calls']", {"parallel_tool_calls"}),
        ("registry.ollama.ai/library/gemma does not support tools", set()),
    ],
)
def test_only_the_optional_field_that_a_refusal_names_is_left_out(refusal, dropped):
    fixed = fixed_request(REQUEST, [*quirks_named_by(refusal, "openai-chat")])
    assert REQUEST.keys() - fixed.keys() == dropped
