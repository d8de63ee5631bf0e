"""Decides by parsing whether SQL only reads. The connection is read-only as well."""

import logging
import re

import sqlglot
from sqlglot import exp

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


class NotAQuery(Exception):
    """The message tells a model what to change."""


def check_reads_only(sql: str, dialect: str) -> None:
    if re.search(r'(?i)\bu&"', sql):
        raise NotAQuery('Write names plainly, not as U&"...".')
    try:
        parsed = sqlglot.parse(sql, dialect=dialect)
    except sqlglot.ParseError as error:
        where = "{description}, at line {line}, column {col}".format(**error.errors[0])
        raise NotAQuery(f"This is not valid {dialect} SQL: {where}.") from None
    except (sqlglot.errors.SqlglotError, RecursionError):
        raise NotAQuery("The SQL has an unclosed quote or comment, or nests too deep.") from None
    statements = [each for each in parsed if each and not isinstance(each, exp.Semicolon)]
    if len(statements) != 1:
        raise NotAQuery("Give exactly one statement.")
    query = statements[0]
    if not isinstance(query, exp.Query | exp.Values) or query.find(*_WRITES):
        raise NotAQuery("The database is read-only: give a SELECT that writes and locks nothing.")
    # Names too, since PostgreSQL reads (x).f as f(x).
    for node in query.find_all(exp.Anonymous, exp.Identifier):
        if _EFFECTS.fullmatch(node.name):
            raise NotAQuery(f"The database is read-only, so {node.name} is not allowed.")
