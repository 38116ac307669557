from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from chainer_det.config.inheritance import find_config, load_tree, merge
from chainer_det.config.tree import Origin, plain
from chainer_det.config.yaml_text import dump, parse
from chainer_det.errors import UserError
from tests.support import write

keys = st.sampled_from(["a", "b", "c", "type"])
values = st.recursive(
    st.integers(0, 2) | st.lists(st.integers(0, 2), max_size=2),
    lambda inner: st.dictionaries(keys, inner, max_size=3),
)
sections = st.dictionaries(keys, values).map(lambda tree: parse(dump(tree), Origin("x")))


def leaves(tree, path=()):
    if not isinstance(tree, dict):
        return {path: tree}
    return {k: v for key, item in tree.items() for k, v in leaves(item, (*path, key)).items()}


@given(sections, sections)
def test_merging_keeps_every_new_value_invents_none_and_changes_no_input(base, update):
    before = plain(base), plain(update)
    merged = merge(base, update)
    assert all(leaves(merged)[path] == value for path, value in leaves(update).items())
    assert all(value == (leaves(base) | leaves(update))[p] for p, value in leaves(merged).items())
    assert merge(merged, update) == merged
    assert merge(base, base) == base
    assert (plain(base), plain(update)) == before


def test_rules_of_extends():
    write(
        "sub/base.yaml",
        """\
        data: {train: {type: VOC, root: r, split: s}, augment: [1, 2], workers: 2}
        optimizer: {type: SGD, lr: 1}
        model: {type: SSD, insize: 3}
        """,
    )
    write("sub/more.yaml", "data: {workers: 3}")
    write(
        "sub/exp.yaml",
        """\
        extends: [base.yaml, more.yaml]
        data: {train: {type: VOC, root: q}, augment: [3]}
        optimizer: {type: Adam}
        model: {sizes: [1]}
        """,
    )
    tree = load_tree(Path("sub/exp.yaml"))
    assert tree == {
        "data": {"train": {"type": "VOC", "root": "q"}, "augment": [3], "workers": 3},
        "optimizer": {"type": "Adam"},
        "model": {"type": "SSD", "insize": 3, "sizes": [1]},
    }
    assert str(tree["model"].origins["insize"]).endswith("base.yaml:3")


def test_overrides():
    file = write("a.yaml", "optimizer: {type: SGD, momentum: 1}\nitems: [{a: 1}, {a: 2}]")
    overrides = ["optimizer.lr=2e-3", "optimizer.type=Adam", "items.1.a=5", "x.y=[6,iteration]"]
    assert load_tree(file, overrides) == {
        "optimizer": {"type": "Adam", "lr": 0.002},
        "items": [{"a": 1}, {"a": 5}],
        "x": {"y": [6, "iteration"]},
    }


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("lr", "expected key.path=value"),
        ("items.2=1", "items is a list of 2"),
        ("seed.x=1", "seed is a single value"),
        ("stop=[6,", "override stop=.*not valid YAML"),
    ],
)
def test_bad_overrides(override, message):
    with pytest.raises(UserError, match=message):
        load_tree(write("a.yaml", "seed: 1\nitems: [1, 2]"), [override])


def test_a_cycle_is_named():
    write("b.yaml", "\nextends: a.yaml")
    with pytest.raises(UserError, match=r"b\.yaml:2: .*cycle: a\.yaml -> b\.yaml -> a\.yaml"):
        load_tree(write("a.yaml", "extends: b.yaml"))


def test_a_doubling_chain_of_extends_is_cut_short():
    for i in range(30):
        write(f"{i}.yaml", f"extends: [{i + 1}.yaml, {i + 1}.yaml]")
    write("30.yaml", "seed: 1")
    with pytest.raises(UserError, match="extends more than 100 files"):
        load_tree(Path("0.yaml"))


def test_bundled_configs_by_name():
    assert find_config("voc/ssd300") == find_config("configs/voc/ssd300.yaml")
    assert "model" in load_tree(write("quickstart.yaml", "extends: quickstart"))
    with pytest.raises(UserError, match="did you mean ssd_resnet18"):
        find_config("ssd_resnet_18")
