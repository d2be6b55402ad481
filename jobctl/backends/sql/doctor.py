"""What `doctor` says of a database."""

import os
from collections.abc import Sequence
from pathlib import Path

from jobctl.backends.sql.catalog import POSTGRES_OID, Column, Table, printable, quote
from jobctl.backends.sql.database import Database
from jobctl.backends.store import Finding

# A table with privileges on it, such as "SELECT, UPDATE". INSERT includes its sequences.
Need = tuple[Table, str]

_LARGE = 100_000

_SEQUENCES = f"""
    SELECT s.oid::regclass::text
    FROM pg_attrdef a
    JOIN pg_depend d ON (d.classid, d.objid) = ('pg_attrdef'::regclass, a.oid)
    JOIN pg_class s ON s.oid = d.refobjid
    WHERE a.adrelid = {POSTGRES_OID}
      AND CASE WHEN s.relkind = 'S' THEN NOT has_sequence_privilege(s.oid, 'USAGE') END"""
_UNINDEXED_ROWS = f"""
    SELECT reltuples FROM pg_class c WHERE c.oid = {POSTGRES_OID} AND NOT EXISTS (
        SELECT FROM pg_index i
        JOIN pg_attribute a ON (a.attrelid, a.attnum) = (i.indrelid, i.indkey[0])
        WHERE i.indrelid = c.oid AND i.indisvalid AND i.indpred IS NULL AND a.attname = :column)"""


def server(db: Database) -> Finding:
    """Return the finding about the server's version, and whether it takes writes."""
    text = f"{'Postgres' if db.is_postgres else 'SQLite'} {db.server.version}"
    if db.refuses_writes:
        return Finding("server", "note", f"{text}. {db.refuses_writes}")
    return Finding("server", "ok", text)


def system(description: str, problem: str | None) -> Finding:
    """Return the finding about the system's schema: its problem, or else its description."""
    return Finding("system", "problem" if problem else "ok", problem or description)


def privileges(db: Database, *, read: Sequence[Table], requeue: Sequence[Need]) -> list[Finding]:
    """Return whether this role can read and requeue, with the grants that it lacks."""
    if not db.is_postgres:
        return [_file_access(db)]
    to_read = missing_grants(db, [(table, "SELECT") for table in read])
    to_requeue = missing_grants(db, requeue)
    findings = [
        Finding("privileges", "problem", "This role cannot read the queue", " ".join(to_read))
        if to_read
        else Finding("privileges", "ok", "This role can read the queue"),
        Finding("privileges", "note", "This role cannot requeue", " ".join(to_requeue))
        if to_requeue
        else Finding("privileges", "ok", "This role can requeue"),
    ]
    for table in read:
        query = f"SELECT row_security_active({POSTGRES_OID})"
        if db.value(query, schema=table.schema, name=table.name):
            text = f"Row-level security may hide rows of {table.name}"
            findings.append(
                Finding("privileges", "problem", text, f"ALTER ROLE {_role(db)} BYPASSRLS;")
            )
    return findings


def can_read(findings: Sequence[Finding]) -> bool:
    """Return whether `doctor` may go on to query the queue's tables."""
    return not any(each.topic == "privileges" and each.level == "problem" for each in findings)


def _file_access(db: Database) -> Finding:
    """Return whether this user can write the SQLite file and its folder."""
    path = Path(db.address.target)
    if os.access(path, os.W_OK) and os.access(path.parent, os.W_OK):
        return Finding("privileges", "ok", "This user can read the queue and requeue")
    fix = "Run jobctl as a user who may write the file and its folder."
    return Finding("privileges", "note", "This user can read the queue, but cannot requeue", fix)


def _role(db: Database) -> str:
    return str(db.value("SELECT quote_ident(current_user)"))


def missing_grants(db: Database, needs: Sequence[Need]) -> list[str]:
    """Return a GRANT statement for each needed privilege that this role lacks."""
    grants = []
    for table, wanted in needs:
        named = {"schema": table.schema, "name": table.name}
        if not db.value("SELECT has_schema_privilege(:schema, 'USAGE')", schema=table.schema):
            grants.append(printable(f"USAGE ON SCHEMA {quote(table.schema)}"))
        query = f"SELECT has_table_privilege({POSTGRES_OID}, :privilege)"
        if missing := [p for p in wanted.split(", ") if not db.value(query, privilege=p, **named)]:
            grants.append(printable(f"{', '.join(missing)} ON {table}"))
        if "INSERT" in wanted:
            grants += [f"USAGE ON SEQUENCE {name}" for (name,) in db.rows(_SEQUENCES, **named)]
    role = _role(db)
    return [f"GRANT {grant} TO {role};" for grant in dict.fromkeys(grants)]


def missing_index(db: Database, table: Table, column: Column, slows: str) -> list[Finding]:
    """Return a note if a large Postgres table has no full index that starts with `column`."""
    if not db.is_postgres:
        return []
    rows = db.value(_UNINDEXED_ROWS, schema=table.schema, name=table.name, column=column.name)
    if (rows or 0) < _LARGE:
        return []
    text = f"No index on {column.name}, so {slows} scans about {rows:,.0f} rows"
    fix = printable(f"CREATE INDEX CONCURRENTLY ON {table} ({quote(column.name)});")
    return [Finding("index", "note", text, fix)]
