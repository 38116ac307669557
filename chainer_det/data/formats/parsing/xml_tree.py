"""Parses XML, keeps line numbers and refuses entities. Tags match in any letter case."""

import re
from pathlib import Path

import webencodings
from lxml import etree

from chainer_det.errors import UserError
from chainer_det.files import decode, read_bytes

MAX_MEGABYTES = 50
MAX_DEPTH = 50

_DECLARED = re.compile(rb"""\s*<\?xml[^>]*encoding\s*=\s*["']([\w.-]+)""", re.IGNORECASE)
_TOO_DEEP = etree.XPath("/*" * (MAX_DEPTH + 1))


class Element:
    def __init__(self, node: etree._Element, line_offset: int) -> None:
        self.tag: str = re.split("[:}]", node.tag)[-1].lower()  # Without its namespace.
        self.line: int = node.sourceline + line_offset
        self.text: str = (node.text or "").strip()
        self._node, self._line_offset = node, line_offset
        self._children: list[Element] | None = None

    @property
    def children(self) -> list["Element"]:
        if self._children is None:
            self._children = [Element(child, self._line_offset) for child in self._node]
        return self._children

    def all(self, tag: str) -> list["Element"]:
        return [child for child in self.children if child.tag == tag]

    def first(self, tag: str) -> "Element | None":
        return next((child for child in self.children if child.tag == tag), None)

    def get(self, attribute: str) -> str:
        return self._node.get(attribute, "").strip()

    def text_of(self, tag: str) -> str:
        child = self.first(tag)
        return child.text if child else ""


def read_xml(path: Path, encoding: str | None = None, limit_mb: int = MAX_MEGABYTES) -> Element:
    """Returns the root element. `encoding` applies only to a file that declares none."""
    content = read_bytes(path, limit_mb)
    # lxml would refuse what labelling tools write: blank lines first, or an untrue declaration.
    text = decode(content, path, _declared_encoding(content) or encoding)
    blank_lines = text[: len(text) - len(text.lstrip())].count("\n")
    # `recover` lets undeclared namespace prefixes pass. Fatal errors are raised below.
    parser = etree.XMLParser(
        encoding="utf-8",
        resolve_entities=False,
        remove_comments=True,
        remove_pis=True,
        recover=True,
        huge_tree=True,
    )
    try:
        root = etree.fromstring(text.lstrip().encode(), parser)
    except etree.XMLSyntaxError:
        root = None
    if root is not None and (deep := _TOO_DEEP(root)):
        line = deep[0].sourceline + blank_lines
        raise UserError(f"{path}:{line}: nested more than {MAX_DEPTH} deep")
    for error in parser.error_log.filter_from_fatals():
        raise UserError(f"{path}:{error.line + blank_lines}: not valid XML: {error.message}")
    if root is None:
        raise UserError(f"{path}:1: not valid XML: it has no element")
    doctype = root.getroottree().docinfo.internalDTD
    if doctype is not None and (doctype.entities() or list(root.iter(etree.Entity))):
        raise UserError(f"{path}: uses XML entities, which are not expanded")
    return Element(root, blank_lines)


def _declared_encoding(content: bytes) -> str | None:
    declared = _DECLARED.match(content)
    if not declared:
        return None
    label = declared[1].decode().lower()
    if label.startswith(("utf-16", "utf-32")):  # It cannot be, since it was read byte by byte.
        return "utf-8"
    # Tools name a base standard but write Windows' superset, which the web's labels allow for.
    web = webencodings.lookup(label)
    if web and web.name in ("gbk", "shift_jis"):
        return "gb18030" if web.name == "gbk" else "cp932"
    return label
