"""Parses YAML text into a tree, and writes a tree as YAML.

An unquoted scalar stays text unless it is plainly a number, `true`, `false` or `null`. The checker
converts others, such as `no` or `000010`, where the argument's type asks for it.
"""

import re
from pathlib import Path
from typing import Any

import yaml

from chainer_det.config.tree import Items, Origin, Scalar, Section, Value, plain
from chainer_det.errors import UserError
from chainer_det.files import read_text

MAX_MEGABYTES = 1
MAX_VALUES = 100_000
MAX_DEPTH = 50

_BARE = "bare"
_STANDARD = "tag:yaml.org,2002:"
_WHOLE = r"(?:0|[1-9][0-9]*|[1-9][0-9]{0,2}(?:_[0-9]{3})+)"
_INTEGER = re.compile(rf"[-+]?{_WHOLE}")
_REAL = re.compile(rf"[-+]?(?:{_WHOLE}(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?")
_WORDS: dict[str, Scalar] = {
    **dict.fromkeys(("", "~", "null", "Null", "NULL", "None")),
    **dict.fromkeys(("true", "True", "TRUE"), True),
    **dict.fromkeys(("false", "False", "FALSE"), False),
    ".inf": float("inf"),
    "-.inf": float("-inf"),
}


def read_scalar(text: str) -> Scalar:
    if len(text) < 100 and _INTEGER.fullmatch(text):
        return int(text)
    if len(text) < 100 and _REAL.fullmatch(text):
        return float(text)
    return _WORDS.get(text, text)


def parse_file(path: Path) -> Value:
    return parse(read_text(path, MAX_MEGABYTES), Origin(str(path), 1, path.absolute().parent))


def parse(text: str, start: Origin) -> Value:
    """Parse `text` into a tree. Values get line numbers if `start` has one."""
    builder = _TreeBuilder(start)
    try:
        root = yaml.compose(text, _Loader)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        problem = ", ".join(filter(None, [error.context, error.problem]))
        if error.context_mark and mark and start.line and error.context_mark.line != mark.line:
            problem += f" (begun on line {error.context_mark.line + 1})"
        if mark and text.startswith("\t", mark.index):
            problem = "a tab; YAML needs spaces"
        elif ":\xa0" in text:
            line = text.count("\n", 0, text.index(":\xa0")) + 1
            problem += f"; line {line} has a no-break space after its colon"
        elif (begin := error.context_mark or mark) and text.startswith("*", begin.index):
            problem += "; put quotes around a value that starts with *"
        where = builder.origin(mark.line if mark else 0)
        raise UserError(f"{where}: not valid YAML: {problem}") from error
    except yaml.YAMLError as error:
        raise UserError(f"{start.source}: not valid YAML: {error}") from error
    except RecursionError:
        raise UserError(f"{start.source}: nested more than {MAX_DEPTH} deep") from None
    tree = None if root is None else builder.build(root, 0)
    if builder.problems:
        raise UserError("\n".join(dict.fromkeys(builder.problems)))
    return tree


def dump(tree: object) -> str:
    return _dump(tree, default_flow_style=None)


def dump_inline(tree: object) -> str:
    """Return a mapping or a list on one line, as an override would give it."""
    return _dump(tree, default_flow_style=True, width=1 << 30).strip()


def _dump(tree: object, **layout: Any) -> str:
    return yaml.dump(plain(tree), Dumper=_Dumper, sort_keys=False, allow_unicode=True, **layout)


class _Loader(yaml.BaseLoader):
    def resolve(self, kind: Any, value: Any, implicit: Any) -> str:
        if kind is yaml.ScalarNode and implicit[0]:
            return _BARE
        return super().resolve(kind, value, implicit)


class _Dumper(yaml.SafeDumper):
    def represent_text(self, text: str) -> yaml.ScalarNode:
        style = None if read_scalar(text) is text else "'"
        return self.represent_scalar(f"{_STANDARD}str", text, '"' if "\x85" in text else style)


_Dumper.add_representer(str, _Dumper.represent_text)


class _TreeBuilder:
    def __init__(self, start: Origin) -> None:
        self.start = start
        self.problems: list[str] = []
        self.n_values = 0

    def origin(self, line: int, value: yaml.Node | None = None) -> Origin:
        text = value.value if value is not None and value.tag == _BARE else None
        number = None if self.start.line is None else line + 1
        return Origin(self.start.source, number, self.start.folder, text, self.start.layer)

    def build(self, node: yaml.Node, depth: int) -> Value:
        """Convert a YAML node. Each use of an alias becomes a copy of its own."""
        where = self.origin(node.start_mark.line)
        self.n_values += 1
        if self.n_values > MAX_VALUES:
            raise UserError(f"{where}: more than {MAX_VALUES:,} values once aliases are expanded")
        if depth > MAX_DEPTH:
            raise UserError(f"{where}: nested more than {MAX_DEPTH} deep, or an alias holds itself")
        tag = node.tag.removeprefix(_STANDARD)
        if tag == "map" and isinstance(node, yaml.MappingNode):
            return self._section(node, depth)
        if tag == "seq" and isinstance(node, yaml.SequenceNode):
            items = Items()
            for item in node.value:
                items.add(self.build(item, depth + 1), self.origin(item.start_mark.line, item))
            return items
        if isinstance(node, yaml.ScalarNode) and tag in (_BARE, "int", "float", "bool", "null"):
            return read_scalar(node.value)
        if isinstance(node, yaml.ScalarNode) and tag == "str":
            return node.value
        self.problems.append(f"{where}: the tag {node.tag} is not supported; write plain YAML")
        return None

    def _section(self, node: yaml.MappingNode, depth: int) -> Section:
        section = Section()
        first_lines: dict[str, int] = {}
        for key_node, value_node in node.value:
            line = key_node.start_mark.line
            where = self.origin(line, value_node)
            if not isinstance(key_node, yaml.ScalarNode):
                self.problems.append(f"{where}: a key must be a name, not a list or a mapping")
                continue
            key, value = key_node.value, self.build(value_node, depth + 1)
            if key == "<<" and key_node.tag == _BARE:
                self._inherit(section, value, where)
            elif key in first_lines:
                first = first_lines[key] + 1
                self.problems.append(f"{where}: {key}: duplicate key, first given on line {first}")
            else:
                first_lines[key] = line
                section.put(key, value, where)
        return section

    def _inherit(self, section: Section, parents: Value, where: Origin) -> None:
        for parent in parents if isinstance(parents, list) else [parents]:
            if not isinstance(parent, Section):
                self.problems.append(f"{where}: << takes a mapping or a list of mappings")
                continue
            for key in parent:
                if key not in section:
                    section.put(key, parent[key], parent.origins[key])
