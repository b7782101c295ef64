import contextlib
import sqlite3

import pytest

from fognode.write_buffer import WriteBuffer

INSERT = "INSERT INTO items VALUES (?, ?)"
UPDATE = "UPDATE items SET label = ? WHERE id = ?"


@pytest.fixture
def database():
    with contextlib.closing(sqlite3.connect(":memory:")) as connection:
        connection.execute("CREATE TABLE items (id UNIQUE, label)")
        yield connection


def read_items(database):
    return database.execute("SELECT * FROM items ORDER BY rowid").fetchall()


def test_commit_writes_every_row_of_batch_in_order(database):
    buffer, expected = WriteBuffer(), [(-index, str(index)) for index in range(599)]
    for row in expected:
        buffer.add(INSERT, *row)
    batch = buffer.take_batch()
    buffer.add(INSERT, 1, "later")
    batch.commit(database)
    assert read_items(database) == expected
    assert (len(batch), len(buffer)) == (0, 1)


def test_failed_commit_writes_nothing_and_keeps_rows(database):
    buffer = WriteBuffer()
    buffer.add(INSERT, 1, "a")
    buffer.add("INSERT INTO other VALUES (?)", 2)
    with pytest.raises(sqlite3.OperationalError, match="no such table"):
        buffer.commit(database)
    assert read_items(database) == []
    database.execute("CREATE TABLE other (id)")
    buffer.commit(database)
    assert read_items(database) == [(1, "a")]


def test_commit_runs_first_statements_before_others(database):
    buffer = WriteBuffer()
    buffer.add(UPDATE, "worn", 0)
    buffer.add(INSERT, 1, None)
    buffer.add(UPDATE, "worn", 1)
    buffer.commit(database, first=[INSERT])
    assert read_items(database) == [(1, "worn")]
