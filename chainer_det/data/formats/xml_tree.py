"""XML in any declared encoding, with line numbers and without entities."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from xml.parsers import expat

from chainer_det.errors import UserError
from chainer_det.files import decode, read_bytes

MAX_MEGABYTES = 50
MAX_DEPTH = 50

_DECLARED = re.compile(rb"""\s*<\?xml[^>]*encoding\s*=\s*["']([\w.-]+)""", re.IGNORECASE)
# Tools write the name of the base standard, and characters from Windows' superset of it.
_SUPERSETS = {"gb2312": "gb18030", "gbk": "gb18030", "shift_jis": "cp932", "shift-jis": "cp932"}


@dataclass(slots=True)
class Element:
    tag: str  # In lower case, without a namespace prefix.
    line: int
    text: str = ""
    children: list["Element"] = field(default_factory=list)

    def all(self, tag: str) -> list["Element"]:
        return [child for child in self.children if child.tag == tag]

    def first(self, tag: str) -> "Element | None":
        return next((child for child in self.children if child.tag == tag), None)

    def text_of(self, tag: str) -> str:
        child = self.first(tag)
        return child.text.strip() if child else ""


def read_xml(path: Path, encoding: str | None = None) -> Element:
    """`encoding` is for files that declare none."""
    content = read_bytes(path, MAX_MEGABYTES)
    if declared := _DECLARED.match(content):
        name = declared[1].decode().lower()
        # A declaration that can be read byte by byte is not in UTF-16, whatever it says.
        encoding = "utf-8" if name.startswith(("utf-16", "utf-32")) else _SUPERSETS.get(name, name)
    text = decode(content, path, encoding)
    blank_lines = text[: len(text) - len(text.lstrip())].count("\n")
    parser = expat.ParserCreate("utf-8")
    parser.buffer_text = True
    stack = [Element("", 0)]

    def start(tag: str, _: object) -> None:
        element = Element(tag.rpartition(":")[2].lower(), parser.CurrentLineNumber + blank_lines)
        if len(stack) > MAX_DEPTH:
            raise UserError(f"{path}:{element.line}: nested more than {MAX_DEPTH} deep")
        stack[-1].children.append(element)
        stack.append(element)

    def add_text(text: str) -> None:
        if not stack[-1].children:
            stack[-1].text += text

    def refuse_entity(*_: object) -> None:
        line = parser.CurrentLineNumber + blank_lines
        raise UserError(f"{path}:{line}: uses XML entities, which are not expanded")

    parser.StartElementHandler = start
    parser.EndElementHandler = lambda _: stack.pop()
    parser.CharacterDataHandler = add_text
    parser.EntityDeclHandler = parser.SkippedEntityHandler = refuse_entity
    try:
        parser.Parse(text.lstrip().encode(), True)
    except expat.ExpatError as error:
        where = f"{path}:{error.lineno + blank_lines}"
        raise UserError(f"{where}: not valid XML: {expat.ErrorString(error.code)}") from error
    return stack[0].children[0]
