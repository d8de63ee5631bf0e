import re
import sqlite3
from contextlib import closing
from typing import Any

from toolcell_tool import ToolError


def search_products(query: str, max_price: float = float("inf")) -> dict[str, Any]:
    sql = "SELECT * FROM products(?) WHERE price <= ? ORDER BY rank LIMIT 10"
    return {"products": select(sql, words(query, "OR"), max_price)}


def search_museums(city: str = "", subject: str = "") -> dict[str, Any]:
    terms = [f"city: ({words(city, 'AND')})"] if city else []
    terms += [f"{{name subjects}}: ({words(subject, 'OR')})"] if subject else []
    if not terms:
        raise ToolError("Give a city, a subject, or both.")
    sql = "SELECT * FROM museums(?) ORDER BY rank LIMIT 10"
    return {"museums": select(sql, " AND ".join(terms))}


def words(text: str, joiner: str) -> str:
    """Quotes each word, so that nothing a model writes is read as full-text query syntax."""
    return f" {joiner} ".join(f'"{word}"' for word in re.findall(r"\w+", text)) or '""'


def select(sql: str, *parameters: Any) -> list[dict[str, Any]]:
    with closing(sqlite3.connect("file:/data/catalog/catalog.db?mode=ro", uri=True)) as database:
        database.row_factory = sqlite3.Row
        return [dict(row) for row in database.execute(sql, parameters)]
