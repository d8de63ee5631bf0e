import re
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"


def test_each_promise_links_to_a_test_that_exists():
    links = re.findall(r"\[`(test_\w+)`\]\((.+?)\)", (DOCS / "security.md").read_text())
    assert links
    assert [name for name, path in links if f"def {name}(" not in (DOCS / path).read_text()] == []
