import shutil

import pytest
import trustme
from toolcell_tool import ToolError

from tests.egress.built import built_and_serving
from tests.postgres import postgres
from tests.tools.modules import tool_module

CONFIG = """
[secrets]
password = {{ env = "DB_PASSWORD" }}

[grants.query_database]
hosts = ["localhost:{port}"]
folders.public = "public"
secrets = ["password"]
environment.MAX_ROWS = "200"
environment.DATABASE_URL = "postgresql://clerk@localhost:{port}/postgres?{tls}"
"""

TLS = "sslmode=verify-full&sslrootcert=/data/public/ca.pem"
CA = trustme.CA()

# The role may write, so that only the tool's own guards stand in the way.
SCHEMA = """
CREATE ROLE clerk LOGIN PASSWORD 'clerk-password';
CREATE TABLE items (id bigint, name text, price float8);
INSERT INTO items VALUES (1, 'tea', 2.5), (9007199254740993, 'o''clock', NULL);
GRANT ALL ON items TO clerk;
CREATE FUNCTION tidy() RETURNS void LANGUAGE sql AS 'DELETE FROM items';
"""


@pytest.fixture(scope="module")
def database():
    with postgres() as server:
        server.execute(SCHEMA)
        pem = server.folder / "data/server.pem"
        CA.issue_cert("localhost").private_key_and_cert_chain_pem.write_to_path(pem)
        pem.chmod(0o600)
        shutil.chown(pem, pem.parent.stat().st_uid)
        for setting in ("ssl = on", f"ssl_cert_file = '{pem}'", f"ssl_key_file = '{pem}'"):
            server.execute(f"ALTER SYSTEM SET {setting}")
        server.stop()
        server.start()
        yield server


@pytest.fixture(scope="module")
def on_postgres(database, tmp_path_factory):
    folder = tmp_path_factory.mktemp("postgres")
    (folder / "public").mkdir()
    CA.cert_pem.write_to_path(folder / "public/ca.pem")
    config, env = CONFIG.format(port=database.port, tls=TLS), {"DB_PASSWORD": "clerk-password"}
    with built_and_serving(folder, config, env) as rt:
        yield rt.client()


@pytest.fixture(
    params=[
        pytest.param("toolkit", id="sqlite", marks=pytest.mark.command),
        pytest.param(
            "on_postgres", id="postgres", marks=[pytest.mark.command, pytest.mark.postgres]
        ),
    ]
)
def query(request):
    call = request.getfixturevalue(request.param).call
    return lambda sql, **rest: call("query_database", {"sql": sql, **rest})


def test_a_query_with_a_cte_and_parameters_returns_exact_rows(query):
    sql = "WITH t AS (SELECT * FROM items WHERE name = $2 OR id = $1) SELECT * FROM t ORDER BY id"
    call = query(sql, parameters=[1, "o'clock"])
    assert call.result == {
        "columns": ["id", "name", "price"],
        "rows": [[1, "tea", 2.5], ["9007199254740993", "o'clock", None]],
        "truncated": False,
    }, call.error


def test_a_misspelt_quoted_column_is_an_error_and_not_a_string(query):
    assert query("""SELECT "name", '"x"' FROM "items" WHERE id = 1""").result["rows"] == [
        ["tea", '"x"']
    ]
    assert "nmae" in query('SELECT "nmae" FROM items').error


def test_a_parameter_is_never_sql(query):
    sql = "SELECT name FROM items WHERE name = $1 AND name LIKE '%'"
    assert query(sql, parameters=["' OR ''='"]).result["rows"] == []


def test_an_endless_query_stops_at_the_operators_row_cap(query):
    sql = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT i FROM n"
    result = query(sql, max_rows=5000).result
    assert (len(result["rows"]), result["truncated"]) == (200, True)


def test_hidden_writes_change_nothing(query):
    assert "read-only" in query("WITH d AS (DELETE FROM items RETURNING 1) SELECT * FROM d").error
    assert "one statement" in query("SELECT 1; DELETE FROM items").error
    assert query("SELECT count(*) FROM items").result["rows"] == [[2]]


def test_a_mistake_is_explained_by_the_database(query):
    assert "colour" in query("SELECT colour FROM items").error


def test_a_write_that_parsing_cannot_see_is_stopped_by_the_connection(on_postgres, database):
    call = on_postgres.call("query_database", {"sql": "SELECT tidy()"})
    assert "read-only transaction" in call.error
    assert database.execute("SELECT count(*) FROM items") == [(2,)]


def test_postgres_types_arrive_unrounded(on_postgres):
    sql = """SELECT 0.10000000000000000001, DATE '2020-01-02', 'a'::bytea, 'NaN'::float8,
        ARRAY[1], '{"n": 0.10000000000000000001}'::jsonb, INTERVAL '1 month'"""
    assert on_postgres.call("query_database", {"sql": sql}).result["rows"] == [
        [
            *("0.10000000000000000001", "2020-01-02", "61", "nan", [1]),
            *('{"n": 0.10000000000000000001}', "1 mon"),
        ]
    ]


def test_a_superuser_is_refused(on_postgres, database):
    database.execute("ALTER ROLE clerk SUPERUSER")
    try:
        assert "superuser" in on_postgres.call("query_database", {"sql": "SELECT 1"}).error
    finally:
        database.execute("ALTER ROLE clerk NOSUPERUSER")


def test_a_query_is_explained_and_a_write_is_not(query):
    call = query("explain select name from items where id = $1", parameters=[1])
    assert "Seq Scan on items" in str(call.result) or "OpenRead" in str(call.result), call.error
    assert "read-only" in query("explain delete from items").error


def test_each_database_takes_its_own_explain_options(toolkit, on_postgres):
    def explain(client, sql):
        call = client.call("query_database", {"sql": sql})
        return call.error or str(call.result["rows"])

    assert "SCAN items" in explain(toolkit, "EXPLAIN QUERY PLAN SELECT * FROM items")
    assert '"Actual Rows": 2' in explain(on_postgres, "EXPLAIN (ANALYZE, FORMAT JSON) TABLE items")
    assert "read-only transaction" in explain(on_postgres, "EXPLAIN ANALYZE SELECT tidy()")


def test_any_value_that_postgres_can_print_comes_back(on_postgres, database):
    values = {
        "'infinity'::timestamptz": "infinity",
        "'-infinity'::timestamp": "-infinity",
        "'0044-03-15 BC'::date": "0044-03-15 BC",
        "'12000-01-01'::date": "12000-01-01",
        "'24:00'::time": "24:00:00",
        "'24:00+02'::timetz": "24:00:00+02",
        "ARRAY['infinity', '2020-01-02']::date[]": ["infinity", "2020-01-02"],
        "'[2020-01-02,infinity)'::daterange": "[2020-01-02,infinity)",
        "'[1,)'::int4range": "[1,)",
        "'{[2020-01-02,infinity)}'::datemultirange": "{[2020-01-02,infinity)}",
        "'::ffff:1.2.3.4'::inet": "::ffff:1.2.3.4",
        "'2020-01-02 03:04:05+00'::timestamptz": "2020-01-02T03:04:05+00:00",
        "0.1::float8 + 0.2": 0.1 + 0.2,
    }
    for setting in ("DateStyle = German", "extra_float_digits = 0", "TimeZone = 'UTC'"):
        database.execute(f"ALTER ROLE clerk SET {setting}")
    try:
        call = on_postgres.call("query_database", {"sql": f"SELECT {', '.join(values)}"})
    finally:
        database.execute("ALTER ROLE clerk RESET ALL")
    assert not call.error
    assert call.result["rows"] == [list(values.values())]


def test_sqlite_text_that_is_not_utf8_comes_back_escaped(toolkit):
    call = toolkit.call("query_database", {"sql": "SELECT CAST(x'636166e9' AS TEXT), 'café'"})
    assert call.result["rows"] == [["caf\\xe9", "café"]]


def test_the_size_limit_counts_utf8_bytes(toolkit):
    def letters(count):
        sql = "SELECT replace(hex(zeroblob($1)), '00', 'я')"
        return toolkit.call("query_database", {"sql": sql, "parameters": [count]})

    assert letters(1 << 20).result["rows"] == [["я" * (1 << 20)]]
    assert "is over" in letters(3 << 20).error


def test_a_misspelt_row_cap_is_an_error(monkeypatch):
    monkeypatch.setenv("DATABASE_URL", "sqlite:///data/shop/shop.db")
    monkeypatch.setenv("MAX_ROW", "10")
    with pytest.raises(ToolError, match="Write MAX_ROWS"):
        tool_module("query_database", "query_database")
    monkeypatch.delenv("MAX_ROW")
    monkeypatch.setenv("MAX_ROWS", "10")
    assert tool_module("query_database", "query_database").MAX_ROWS == "10"
