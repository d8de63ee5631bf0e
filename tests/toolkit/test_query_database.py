import shutil

import pytest
import trustme

from tests.egress.built import built_and_serving
from tests.postgres import postgres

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


@pytest.fixture(params=["toolkit", "on_postgres"], ids=["sqlite", "postgres"])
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
