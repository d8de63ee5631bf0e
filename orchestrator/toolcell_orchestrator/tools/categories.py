"""Groups a long list of tools into categories, of which a model sees a few at a time."""

from collections import defaultdict
from collections.abc import Iterable

from toolcell import Tool

# More than one, so that a task that spans two does not switch back and forth.
OPEN_CATEGORIES = 2


def group_by_category(tools: Iterable[Tool], size: int) -> dict[str, list[str]]:
    """Tool names by category. One that is too large for a model is split into numbered parts."""
    declared: dict[str, list[str]] = defaultdict(list)
    for tool in tools:
        declared[tool.category or "other"].append(tool.name)
    groups = {}
    for category, names in sorted(declared.items()):
        for part, start in enumerate(range(0, len(names), size), 1):
            label = f"{category} (part {part})" if len(names) > size else category
            groups[label] = names[start : start + size]
    return groups
