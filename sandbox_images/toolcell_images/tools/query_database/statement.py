"""Decides by parsing whether SQL only reads. The connection is read-only as well."""

import logging
import re
from typing import NamedTuple

import sqlglot
from sqlglot import TokenType, exp

# sqlglot logs the text of a statement that it does not know.
logging.getLogger("sqlglot").disabled = True

_WRITES = (exp.DML, exp.DDL, exp.Command, exp.Into, exp.Lock)
# These act outside the transaction, or run SQL from a string, so read-only does not stop them.
_EFFECTS = re.compile(
    r"set_config|nextval|setval|load_extension|dblink(_\w+)?|lo_(import|export|unlink|put|creat\w*)"
    r"|(query|cursor)_to_xml\w*|ts_(stat|rewrite)|crosstab\d?|connectby|xpath_table"
    r"|pg_(terminate|cancel|reload|rotate|promote|switch|create|drop|copy|notify|backup|read|ls"
    r"|file|log|logical|replication_origin|replication_slot|wal_replay|stat_\w*reset|\w*advisory)"
    r"(_\w+)?",
    re.IGNORECASE,
)
_GAP = r"(?:\s|--[^\n\r]*|/\*.*?\*/)*+"
_OPTION = r"\s*(?!(?:select|values|table|with)\b)[a-z_]+(?:\s+(?:\w+|'\w+'))?\s*"
_EXPLAIN = re.compile(
    rf"{_GAP}explain\b{_GAP}"
    rf"(?P<options>\({_OPTION}(?:,{_OPTION})*\)|(?:\s*(?:query\s+plan|analy[sz]e|verbose)\b)*)",
    re.IGNORECASE | re.DOTALL | re.ASCII,
)
_TABLE = re.compile(r"^\s*table\b", re.IGNORECASE)
# Operators of pgvector and pg_trgm that sqlglot does not know. None holds a quote or a comment.
_EXTENSION_OPERATORS = re.compile(r"<[#+~%]>|<<?%|%>>?")
_INSTEAD = {
    "SHOW": "Use SELECT current_setting('name'), or query information_schema.",
    "PRAGMA": "Select from the pragma's function, as in SELECT * FROM pragma_table_info('items').",
}


class Statement(NamedTuple):
    """A query that only reads, and the EXPLAIN to put before it, if its plan is wanted."""

    query: str
    explain: str


class NotAQuery(Exception):
    """The message tells a model what to change."""


def check_reads_only(sql: str, dialect: str) -> Statement:
    """Returns the statement to run in place of `sql`, or raises NotAQuery."""
    sql, explain = sql.removeprefix("\ufeff"), ""
    if prefix := _EXPLAIN.match(sql):
        # Written anew without its comments, so that the server reads only what was checked.
        sql, explain = sql[prefix.end() :], f"EXPLAIN {prefix['options']} "
    sql = _TABLE.sub("SELECT * FROM", sql)  # the same query, in a form that sqlglot knows
    _check_query(_EXTENSION_OPERATORS.sub(" = ", sql), dialect)
    return Statement(sql, explain)


def _check_query(sql: str, dialect: str) -> None:
    if re.search(r'(?i)\bu&"', sql):
        raise NotAQuery('Write names plainly, not as U&"...".')
    try:
        parsed = sqlglot.parse(sql, dialect=dialect)
    except sqlglot.ParseError as error:
        where = "{description}, at line {line}, column {col}".format(**error.errors[0])
        raise NotAQuery(
            f"This {dialect} SQL is not valid, or uses syntax that cannot be checked: {where}."
        ) from None
    except (sqlglot.errors.SqlglotError, RecursionError):
        raise NotAQuery("The SQL has an unclosed quote or comment, or nests too deep.") from None
    statements = [each for each in parsed if each and not isinstance(each, exp.Semicolon)]
    if len(statements) != 1:
        raise NotAQuery("Give exactly one statement.")
    query = statements[0]
    if advice := _INSTEAD.get(query.name.upper() if query.key == "command" else query.key.upper()):
        raise NotAQuery(f"Only a SELECT is allowed. {advice}")
    if not isinstance(query, exp.Query | exp.Values) or query.find(*_WRITES):
        raise NotAQuery("The database is read-only: give a SELECT that writes and locks nothing.")
    tokens = sqlglot.tokenize(sql, dialect)
    for before, name, after in zip([None, *tokens], tokens, [*tokens[1:], None], strict=False):
        # After a dot too, since PostgreSQL reads (x).f as f(x). A bare name is a column or a table.
        dotted = before and before.token_type is TokenType.DOT
        called = after and after.token_type is TokenType.L_PAREN
        if (dotted or called) and _EFFECTS.fullmatch(name.text):
            raise NotAQuery(f"The database is read-only, so {name.text} is not allowed.")
