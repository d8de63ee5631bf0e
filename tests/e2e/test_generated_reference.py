"""The reference pages for configuration and commands say what the code says."""

import click
import pytest
from pydantic import BaseModel, Field

from docs import generate


class Described(BaseModel):
    size: int = Field(5, ge=1, le=2000)
    """How large, as `a|b`."""


class Undescribed(Described):
    colour: str = "red"


def test_the_generated_pages_are_current():
    stale = [page.name for page, text in generate.pages().items() if page.read_text() != text]
    assert stale == [], "Run `make docs`."


def test_a_key_is_listed_with_its_type_default_bounds_and_description():
    *_, table = generate.model_sections(Described, "Example")
    assert table.endswith(r"| `size` | integer | `5` | ≥ 1, ≤ 2,000 | How large, as `a\|b`. |")


def test_a_key_with_no_description_is_refused():
    with pytest.raises(ValueError, match=r"Undescribed\.colour needs a docstring"):
        list(generate.model_sections(Undescribed, "Example"))


def test_an_option_is_listed_only_with_help_text():
    def sections(help_text):
        option = click.Option(["--fast"], is_flag=True, help=help_text)
        command = click.Command("run", params=[option], help="Runs it.")
        return list(generate.command_sections(click.Context(command, info_name="run")))

    assert sections("Hurry.")[-1].endswith("| `--fast` | Hurry. |")
    with pytest.raises(ValueError, match="`run --fast` needs help text"):
        sections(None)
