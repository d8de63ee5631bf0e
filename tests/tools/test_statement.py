import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.tools.modules import tool_module

statement = tool_module("query_database", "statement")

READS = [
    "SELECT 1;",
    "select * from items where name = $1 and price > $2 limit $3; -- done",
    "WITH cheap AS (SELECT * FROM items) SELECT * FROM cheap",
    "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT i FROM n",
    "SELECT 'a; DROP TABLE items', \"update\", replace(name, 'a', 'b') FROM items /* delete */",
    "SELECT 1 UNION SELECT rank() OVER (ORDER BY price) FROM items",
    "VALUES (1), (2)",
    "\ufeffSELECT 1\r\n",
    "TABLE items",
    "SELECT embedding <#> $1, name <% 'tea' FROM items",
    "SELECT nextval, dblink_id FROM crosstab",
    "explain select 1",
    "-- why slow?\nEXPLAIN /* x */ (ANALYZE, FORMAT 'json', COSTS off) SELECT 1;",
    "EXPLAIN QUERY PLAN SELECT 1",
    "EXPLAIN (SELECT 1)",
]
WRITES = [
    "",
    "DELETE FROM items",
    "SELECT 1; DELETE FROM items",
    "SELECT 1; COMMIT; SELECT 2",
    "WITH gone AS (DELETE FROM items RETURNING *) SELECT * FROM gone",
    "WITH a AS (WITH b AS (UPDATE items SET price = 0 RETURNING 1) SELECT 1) SELECT 1",
    "WITH a AS (SELECT 1) INSERT INTO items SELECT * FROM a",
    "SELECT * INTO copy FROM items",
    "SELECT * FROM items FOR UPDATE",
    "EXPLAIN ANALYZE DELETE FROM items",
    "EXPLAIN (ANALYZE) SELECT * INTO copy FROM items",
    "EXPLAIN ANALYZE CREATE TABLE copy AS SELECT 1",
    "EXPLAIN SELECT 1; DELETE FROM items",
    "EXPLAIN ANALYZE SELECT nextval /* x */ ('ids')",
    "EXPLAIN",
    "TABLE items FOR UPDATE",
    "COPY items TO '/tmp/x'",
    "ATTACH 'x' AS x",
    "VACUUM INTO 'x'",
    "PRAGMA query_only = OFF",
    "SELECT pg_catalog.set_config('transaction_read_only', 'off', true)",
    'SELECT * FROM "pg_terminate_backend"(1)',
    "SELECT (1).pg_cancel_backend",
    'SELECT U&"lo_\\0069mport"(1)',
    "SELECT query_to_xml('select 1', true, true, '')",
    "SELECT " + "(" * 5000,
]


@pytest.mark.parametrize("dialect", ["sqlite", "postgres"])
@pytest.mark.usefixtures("deep_recursion")
def test_only_a_single_reading_statement_passes(dialect):
    for sql in READS:
        statement.check_reads_only(sql, dialect)
    for sql in WRITES:
        with pytest.raises(statement.NotAQuery):
            statement.check_reads_only(sql, dialect)
            pytest.fail(sql)


@pytest.mark.parametrize(
    ("sql", "dialect", "advice"),
    [
        ("show timezone", "postgres", "current_setting"),
        ("pragma table_info(t)", "sqlite", "pragma_"),
    ],
)
def test_a_statement_that_has_a_select_form_is_pointed_to_it(sql, dialect, advice):
    with pytest.raises(statement.NotAQuery, match=advice):
        statement.check_reads_only(sql, dialect)


WORDS = st.sampled_from(sorted({word for sql in READS + WRITES[:-1] for word in sql.split()}))


@given(st.text() | st.lists(WORDS).map(" ".join), st.sampled_from(["sqlite", "postgres"]))
def test_any_text_passes_or_is_refused_with_a_reason(sql, dialect):
    with contextlib.suppress(statement.NotAQuery):
        statement.check_reads_only(f"SELECT {sql}", dialect)
