"""Dialects that the frequency of a separator does not reveal."""

import pytest

from taskgraph.graph.options.read_options import ReadOptions
from taskgraph.tables.readers.dialects import Dialect, find_dialect, resolve_quoting


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("1,5;2,5\n3,5;4,5\n", Dialect(";")),
        ("Study, wave 2\nid;x\n1,5;2\n3,5;4\n", Dialect(";")),
        ("Study 3\nid,tags\n1,a;b;c\n2,d;e;f\n", Dialect(",")),
        ("last, first\tage\nLee, K\t3\n", Dialect("\t")),
        ("Study 3\n'id','t'\n'1','a,b,c'\n'2','d,e,f'\n", Dialect(",", "'")),
        ("id,t\n1,'tis so\n2,the dogs'\n3,'twas\n", Dialect(",")),
        ('id;t\n"1";"a \\"b\\"; c"\n', Dialect(";", escape="\\")),
        ('id,path\n1,"C:\\a\\"\n2,"C:\\b\\"\n', Dialect(",")),
        ("id x\n1  2\n", Dialect(" ")),
    ],
)
def test_find_dialect(text, expected):
    assert find_dialect(text.encode(), text, ".txt", ReadOptions()) == expected


def test_escape_after_head():
    head = "id,t\n" + '1,"a"\n' * 60
    assert find_dialect(f'{head}2,"b \\"c\\""\n'.encode(), head, ".csv", ReadOptions()).escape == "\\"


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ('1,"a"\n2,"b ""c"""\n', Dialect(is_multiline=False)),
        ('"1\n",a\n', Dialect()),
        ('1,"a\nb,c"\n', Dialect()),
        ('1,"a\n2,b\n', Dialect(quote=None, is_multiline=False)),
        ('"a\tb"\n', Dialect("\t", quote=None, is_multiline=False)),
    ],
)
def test_resolve_quoting(body, expected):
    assert resolve_quoting(f"title\n{body}".encode(), 6, Dialect(expected.separator), 2, False) == expected
