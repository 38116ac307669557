import time
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from chainer_det.config.tree import Origin
from chainer_det.config.yaml_text import dump, parse, parse_file
from chainer_det.errors import UserError

START = Origin("a.yaml", 1)
scalars = st.none() | st.booleans() | st.integers(-(10**20), 10**20) | st.floats(allow_nan=False)
trees = st.recursive(
    scalars | st.text() | st.sampled_from(["1e-3", "None", "no", "010", "1_000", ".5", "<<", "~"]),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=5), inner, max_size=3)
    ),
)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("1e-3", 0.001),
        ("-2.5E+2", -250.0),
        (".5", 0.5),
        ("120_000", 120000),
        ("None", None),
        ("no", "no"),
        ("on", "on"),
        ("000010", "000010"),
        ("2007_000032", "2007_000032"),
        ("12:30", "12:30"),
        ("2026-01-02", "2026-01-02"),
        ("'1'", "1"),
        ("!!str 1", "1"),
        ("True", True),
    ],
)
def test_scalars_read_as_meant(text, value):
    found = parse(f"key: {text}", START)["key"]
    assert (found, type(found)) == (value, type(value))


@given(trees)
def test_dump_reads_back_here_and_in_pyyaml(tree):
    assert parse(dump({"key": tree}), START) == {"key": tree}
    assert yaml.safe_load(dump({"key": tree})) == {"key": tree}


@given(st.text(st.sampled_from(list("ab:-[]{},&*!|>'\"#?<= \n\t01.e\0é")), max_size=30))
def test_any_text_gives_a_tree_or_names_the_file(text):
    try:
        tree = parse(text, START)
    except UserError as error:
        assert str(error).startswith("a.yaml")
    else:
        assert parse(dump(tree), START) == tree


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_encodings_and_line_ends(encoding, newline):
    Path("実験.yaml").write_bytes(f"a: 1{newline}名前: 梨{newline}".encode(encoding))
    tree = parse_file(Path("実験.yaml"))
    assert tree == {"a": 1, "名前": "梨"}
    assert str(tree.origins["名前"]) == "実験.yaml:2"


def test_aliases_are_copies_and_merge_keys_yield_to_own_keys():
    tree = parse("a: &x {p: 1, q: 2}\nb: *x\nc: {q: 3, <<: *x}", START)
    assert tree["a"] == tree["b"] and tree["a"] is not tree["b"]
    assert tree["c"] == {"p": 1, "q": 3}


LAUGHS = "a0: &a0 [x, x]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(40))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a: 1\nb: 2\na: 3", "a.yaml:3: a: duplicate key, first given on line 1"),
        (b"a:\n\tb: 1", "a.yaml:2: .*a tab"),
        (b"a: [1,\nb: 2\n", "a.yaml:3: .*begun on line 1"),
        (b"match: */b", "put quotes around"),
        (b"a: !!python/object/apply:os.getcwd []", "tag .* is not supported"),
        (b"a: 1\nb: caf\xe9", "a.yaml:2: not in the utf-8 encoding"),
        ("a: 1".encode("utf-16-le"), "UTF-16 without a byte-order mark"),
        (b"a: &x [*x]", "an alias holds itself"),
        (b"[" * 100_000, "nested more than"),
        (LAUGHS.encode(), "once aliases are expanded"),
        (b"#" * (1 << 20) + b"\n", "larger than the limit of 1 MB"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_refusals_are_quick_and_name_the_cause(content, message):
    Path("a.yaml").write_bytes(content)
    started = time.process_time()
    with pytest.raises(UserError, match=message):
        parse_file(Path("a.yaml"))
    assert time.process_time() - started < 5
