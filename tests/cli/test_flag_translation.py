"""Library messages name Python parameters, and the commands show them as flags."""

from pathlib import Path

import pytest

from kdstore.cli import main
from kdstore.cli.flag_translation import translate_parameters


@pytest.mark.parametrize(
    ("command", "message", "expected"),
    [
        ("build", "pass `invalid='skip'` or `overwrite=True`", "pass --skip-invalid or --overwrite"),
        ("build", "`decimal='.'` or `decimal=','`", "--decimal . or --decimal ,"),
        ("build", "the file's `encoding=`, rows' `key`", "the file's --encoding, rows' --key"),
        ("build", "`date_order=\"dmy\"`, `layout='folder'`", "--date-order dmy, --folder"),
        ("build", "`lat='y', lon='x'` or `ra=, dec=`", "--lat y --lon x or --ra --dec"),
        ("build", "`coords=['x', 'y']`, `coords=[0, 1, ...]`", "--coords x,y, --coords 0,1,..."),
        ("build", "`missing=['n/a', -9]`", "--missing n/a --missing -9"),
        ("build", "`lat='deg `N`'`", "--lat 'deg `N`'"),
        ("build", "`columns=`", "--columns"),
        ("nearest", "`columns=`", "--keep"),
        ("within", "`columns=`, `invalid='skip'`", "--keep, --skip-invalid"),
    ],
)
def test_parameters_become_the_flags_of_the_command(command, message, expected):
    assert translate_parameters(message, main.commands[command], []) == expected


@pytest.mark.parametrize(
    "message",
    [
        "`types=`",
        "`lat='y', types={}`",
        "`invalid='raise'`",
        "`overwrite=False`",
        "`index.query(k=1)` and `1 +`",
        "column '`columns=`' and column \"it's `coords=`\"",
    ],
)
def test_other_spans_and_quoted_data_are_unchanged(message):
    assert translate_parameters(message, main.commands["build"], []) == message


def test_file_names_and_column_names_are_unchanged(run):
    Path("`key=`.csv").write_text("`columns=`,b\n1,text\n")
    message = run("build `key=`.csv -o a.h5", code=1).stderr
    assert "`key=`.csv" in message
    assert "'`columns=`'" in message
    assert "--coords" in message
