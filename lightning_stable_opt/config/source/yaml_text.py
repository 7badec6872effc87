"""YAML text to dicts, lists and scalars, with the line of every key.

PyYAML composes the nodes, and none of its constructors runs: a tag in somebody else's section
neither fails nor makes an object.
"""

import json
import re
import unicodedata
from pathlib import Path
from typing import Any

import yaml
from yaml.composer import Composer

from lightning_stable_opt.config.errors import (
    ConfigError,
    KeyPath,
    MissingSourceError,
    Origin,
    did_you_mean,
    first_line,
    shown,
)
from lightning_stable_opt.config.schema import Value
from lightning_stable_opt.config.source.tree import copy_tree, excess

_MAX_BYTES = 1 << 20
# Spaces that web pages and word processors insert, and that YAML takes for letters.
ODD_SPACE = re.compile("[\u00a0\u2000-\u200d\u202f\u205f\u2060\u3000\ufeff]")
_ODD_SPACE_IN_LAYOUT = re.compile(rf"[ -]*(?:\w[\w.-]*(?:: *)?)?{ODD_SPACE.pattern}")
_INTEGER = re.compile(r"[-+]?[0-9][0-9_]{0,60}")
_FLOAT = re.compile(r"[-+]?(?:[0-9][0-9_]*(?:\.[0-9_]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?")
_WORDS: dict[str, Value] = {
    **dict.fromkeys(("", "~", "null", "none")),
    **dict.fromkeys(("true", "yes", "on"), True),
    **dict.fromkeys(("false", "no", "off"), False),
    **{f"{sign}.{word}": float(sign + word) for sign in ("", "+", "-") for word in ("inf", "nan")},
}
_CONTROL = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\ufffe\uffff]")


def scalar(text: str) -> Value:
    """What unquoted text means. Unlike in YAML 1.1, `1e-3` is a number, `010` ten and `None` null."""
    if _INTEGER.fullmatch(text):
        return int(text.replace("_", ""))
    if _FLOAT.fullmatch(text):
        return float(text.replace("_", ""))
    return _WORDS.get(text.lower(), text)


def odd_space_problem(text: str) -> str | None:
    found = ODD_SPACE.search(text)
    if found is None:
        return None
    name = unicodedata.name(found.group()).lower()
    return f"there is a {name} (U+{ord(found.group()):04X}) here. Retype it as an ordinary space."


def read_file(path: Path) -> tuple[Value, Origin]:
    try:
        with path.expanduser().open("rb") as file:
            raw = file.read(_MAX_BYTES + 1)
    except FileNotFoundError:
        beside = (other.name for other in path.parent.glob("*.y*ml"))
        raise MissingSourceError(f"{path}: no such file.{did_you_mean(path.name, beside)}") from None
    except (OSError, ValueError, RuntimeError) as error:
        raise ConfigError(f"{path}: cannot be read: {first_line(error)}.") from None
    if len(raw) > _MAX_BYTES:
        raise ConfigError(f"{path}: the file is larger than the limit of {_MAX_BYTES:,} bytes.")
    origin = Origin(str(path))
    return read_text(raw.decode(json.detect_encoding(raw), errors="replace"), origin), origin


def read_text(text: str, origin: Origin) -> Value:
    """The value of one YAML document, None if it is empty. Fills in `origin.lines`."""
    lines = re.split(r"\r*\n|\r", text.lstrip("\ufeff"))
    # YAML stumbles over a tab or odd space even where it only pads a blank line or a comment.
    tidy = ["" if line.lstrip()[:1] in ("", "#") else line.rstrip() for line in lines]
    verbatim = _block_scalar_lines(lines, tidy)
    for index, line in enumerate(lines):
        if index in verbatim:
            tidy[index] = line
        elif line.startswith("```"):
            raise origin.line_error(index, "this is a Markdown code fence. Delete the lines with ```.")
        elif _ODD_SPACE_IN_LAYOUT.match(line) and line.split("#")[0].strip():
            raise origin.line_error(index, odd_space_problem(line))
        elif re.match("\ufffd[ \ufffd]+[a-z_]+:", line):
            raise origin.line_error(index, "this line is indented with bytes that are not UTF-8. Use spaces.")
    try:
        return _Loader("\n".join(tidy), origin).read()
    except yaml.MarkedYAMLError as error:
        marks = [mark.line for mark in (error.problem_mark, error.context_mark) if mark is not None]
        raise _syntax_error(origin, lines, marks, str(error.problem)) from None
    except (yaml.YAMLError, UnicodeError) as error:
        marks = [i for i, line in enumerate(lines) if not line.replace("\t", "").isprintable()]
        raise _syntax_error(origin, lines, marks, first_line(error)) from None


def _block_scalar_lines(lines: list[str], tidy: list[str]) -> set[int]:
    """The lines that are text under a `|` or `>`, found by reading with the `#` of each comment put back."""
    outline = [line if line.lstrip(" ")[:1] == "#" else kept for line, kept in zip(lines, tidy, strict=True)]
    try:
        loader = _Loader("\n".join(_CONTROL.sub("?", line) for line in outline), Origin(""))
        loader.read()
    except (yaml.YAMLError, UnicodeError, ConfigError):
        return set()  # The reading that counts will say what is wrong.
    found = set()
    for block in loader.block_scalars:
        end, indentation = block.end_mark, ""
        for index in range(block.start_mark.line + 1, end.line + (end.column > 0)):
            indentation = indentation or outline[index].removesuffix(outline[index].lstrip(" "))
            if indentation and lines[index].startswith(indentation):
                found.add(index)
        # A blank line in place of the comment that ends a block would become part of it.
        if end.line < len(lines) and outline[end.line].lstrip(" ")[:1] == "#":
            found.add(end.line)
    return {index for index in found if not _CONTROL.search(lines[index])}


def _syntax_error(origin: Origin, lines: list[str], marks: list[int], problem: str) -> ConfigError:
    """Name the invisible character where one is the likely cause; else pass on the parser's words."""
    marks = [min(mark, len(lines) - 1) for mark in marks[:2]] or [0]
    for mark in marks:
        code = lines[mark].split("#")[0]
        if "\t" in code:
            return origin.line_error(mark, "there is a tab here. YAML needs spaces.")
        if ODD_SPACE.search(code):
            return origin.line_error(mark, odd_space_problem(code))
        if re.fullmatch(r" *\w+:[^\s:/][^:]*", code):
            return origin.line_error(
                mark, f"not valid YAML: put a space after the colon in {shown(code.strip())}."
            )
    line = lines[marks[0]].strip()
    advice = " Quote a pattern that starts with *." if re.search(r"[:\[,-] *\*", line) else ""
    if line.startswith("```"):
        advice = " Delete the Markdown code fence."
    return origin.line_error(marks[0], f"not valid YAML: {problem}, at {shown(line)}.{advice}")


class _Loader(getattr(yaml, "CSafeLoader", yaml.SafeLoader), Composer):  # type: ignore[misc]
    """libyaml's parser under PyYAML's Python composer, which can be stopped at the limits."""

    def __init__(self, text: str, origin: Origin) -> None:
        super().__init__(text)  # type: ignore[call-arg]
        self.anchors = {}
        self.block_scalars: list[yaml.ScalarNode] = []
        self._text, self._origin = text, origin
        self._nodes = self._depth = 0

    def read(self) -> Value:
        found = None
        while Composer.check_node(self):
            line = self.peek_event().start_mark.line
            value = copy_tree(self.compose_document(), self._origin, self._unwrap)
            if found is not None and value is not None:
                raise self._origin.line_error(line, "a second YAML document starts here. Keep one to a file.")
            found = value if found is None else found
        return found

    def resolve(self, *_: object) -> str:
        return ""  # No tag is implied: `scalar` says what plain text means.

    def compose_node(self, parent: yaml.Node | None, index: yaml.Node | int | None) -> yaml.Node:
        event = self.peek_event()
        self._count(1, event)
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self.anchors:
                problem = f"*{event.anchor} refers to no complete anchor above it"
                raise self._error(event, f"{problem}. Quote a pattern that starts with *.")
            return super().compose_node(parent, index)
        # An anchor counts once its value is complete, so it can be used again but cannot contain itself.
        anchor, event.anchor = event.anchor, None
        self._depth += 1
        node = self.anchors[anchor] = super().compose_node(parent, index)
        self._depth -= 1
        if isinstance(node, yaml.MappingNode):
            node.value = self._merged(node)
        elif isinstance(node, yaml.ScalarNode) and node.style in ("|", ">"):
            self.block_scalars.append(node)
        return node

    def _merged(self, mapping: yaml.MappingNode) -> dict[str, tuple[yaml.Node, yaml.Node]]:
        """The pairs by the text of their keys. PyYAML's own merging lets a duplicate key pass."""
        own: dict[str, tuple[yaml.Node, yaml.Node]] = {}
        inherited: dict[str, tuple[yaml.Node, yaml.Node]] = {}
        for key, value in mapping.value:
            name = key.value
            if not isinstance(key, yaml.ScalarNode):  # As in a template's `{{ name }}`.
                start = key.start_mark.index
                name = " ".join(self._text[start : min(key.end_mark.index, start + 80)].split())
            if name in own:
                first = own[name][0].start_mark.line + 1
                raise self._error(key, f"duplicate key {shown(name)}; it is also on line {first}.")
            if name != "<<":
                own[name] = key, value
                continue
            for base in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                if not isinstance(base, yaml.MappingNode):
                    raise self._error(key, "<< takes a mapping, or a list of mappings.")
                self._count(len(base.value), key)
                inherited = base.value | inherited
        return inherited | own

    def _unwrap(self, node: yaml.Node, path: KeyPath) -> object:
        self._origin.lines.setdefault(path, node.start_mark.line + 1)
        if isinstance(node, yaml.MappingNode):
            for name, (key, _) in node.value.items():
                self._origin.lines[(*path, name)] = key.start_mark.line + 1
            return {name: value for name, (_, value) in node.value.items()}
        is_plain = isinstance(node, yaml.ScalarNode) and not node.style
        return scalar(node.value) if is_plain and node.tag != "tag:yaml.org,2002:str" else node.value

    def _count(self, nodes: int, place: Any) -> None:
        self._nodes += nodes
        if problem := excess(self._nodes, self._depth):
            raise self._error(place, problem)

    def _error(self, place: Any, problem: str) -> ConfigError:
        return self._origin.line_error(place.start_mark.line, problem)
