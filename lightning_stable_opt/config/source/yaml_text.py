"""YAML text to dicts, lists and scalars, with the line of every key.

Only PyYAML's parser runs, and none of its constructors: a tag in somebody else's section
neither fails nor makes an object.
"""

import json
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from lightning_stable_opt.config import errors
from lightning_stable_opt.config.errors import ConfigError, KeyPath, Origin, first_line, shown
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
    if not (found := ODD_SPACE.search(text)):
        return None
    name = unicodedata.name(found[0]).lower()
    return f"there is a {name} (U+{ord(found[0]):04X}) here. Retype it as an ordinary space."


def read_file(path: Path, origin: Origin) -> Value:
    try:
        with path.expanduser().open("rb") as file:
            raw = file.read(_MAX_BYTES + 1)
    except FileNotFoundError:
        advice = errors.did_you_mean(path.name, (other.name for other in path.parent.glob("*.y*ml")))
        raise errors.MissingSourceError(f"{path}: no such file.{advice}") from None
    except (OSError, ValueError, RuntimeError) as error:
        raise ConfigError(f"{path}: cannot be read: {first_line(error)}.") from None
    if len(raw) > _MAX_BYTES:
        raise ConfigError(f"{path}: the file is larger than the limit of {_MAX_BYTES:,} bytes.")
    return read_text(raw.decode(json.detect_encoding(raw), errors="replace"), origin)


def read_text(text: str, origin: Origin) -> Value:
    """The value of one YAML document, None if it is empty. Fills in `origin.lines`."""
    lines = re.split(r"\r*\n|\r", text.lstrip("\ufeff"))
    # YAML stumbles over a tab or odd space even where it only pads a blank line or a comment.
    tidy = ["" if line.lstrip()[:1] in ("", "#") else line.rstrip() for line in lines]
    verbatim = _block_scalar_lines(lines, tidy)
    for index, line in enumerate(lines):
        if index in verbatim:
            tidy[index] = line
        elif _ODD_SPACE_IN_LAYOUT.match(line) and line.split("#")[0].strip():
            raise origin.line_error(index, odd_space_problem(line))
        elif re.match("\ufffd[ \ufffd]+[a-z_]+:", line):
            raise origin.line_error(index, "this line is indented with bytes that are not UTF-8. Use spaces.")
    try:
        return _Composer("\n".join(tidy), origin).read()
    except (yaml.YAMLError, UnicodeError) as error:
        raise _syntax_error(error, lines, origin) from None


def _block_scalar_lines(lines: list[str], tidy: list[str]) -> set[int]:
    """The lines that are text under a `|` or `>`, found by reading with the `#` of each comment put back."""
    outline = [line if line.lstrip(" ")[:1] == "#" else kept for line, kept in zip(lines, tidy, strict=True)]
    try:
        composer = _Composer("\n".join(_CONTROL.sub("?", line) for line in outline), Origin(""))
        composer.read()
    except (yaml.YAMLError, UnicodeError, ConfigError):
        return set()  # The reading that counts will say what is wrong.
    found = set()
    for header, end in composer.block_scalars:
        indentation = ""
        for index in range(header + 1, end.line + (end.column > 0)):
            indentation = indentation or outline[index].removesuffix(outline[index].lstrip(" "))
            if indentation and lines[index].startswith(indentation):
                found.add(index)
        # A blank line in place of the comment that ends a block would become part of it.
        if end.line < len(lines) and outline[end.line].lstrip(" ")[:1] == "#":
            found.add(end.line)
    return {index for index in found if not _CONTROL.search(lines[index])}


def _syntax_error(error: Exception, lines: list[str], origin: Origin) -> ConfigError:
    """Name the invisible character where one is the likely cause; else pass on the parser's words."""
    if isinstance(error, yaml.MarkedYAMLError):
        marks = [min(mark.line, len(lines) - 1) for mark in (error.problem_mark, error.context_mark) if mark]
    else:
        marks = [i for i, line in enumerate(lines) if not line.replace("\t", "").isprintable()][:2] or [0]
    for mark in [*(index for index, line in enumerate(lines) if line.startswith("```")), *marks]:
        code = lines[mark].split("#")[0]
        if code.lstrip().startswith("```"):
            return origin.line_error(mark, "this is a Markdown code fence. Delete the lines with ```.")
        if "\t" in code:
            return origin.line_error(mark, "there is a tab here. YAML needs spaces.")
        if odd_space := odd_space_problem(code):
            return origin.line_error(mark, odd_space)
        if re.fullmatch(r" *\w+:[^\s:/][^:]*", code):
            return origin.line_error(mark, f"put a space after the colon in {shown(code.strip())}.")
    line, problem = lines[marks[0]].strip(), getattr(error, "problem", None) or first_line(error)
    advice = " Quote a pattern that starts with *." if re.search(r"[:\[,-] *\*", line) else ""
    return origin.line_error(marks[0], f"not valid YAML: {problem}, at {shown(line)}.{advice}")


class _Node(NamedTuple):
    line: int
    text: str  # what it is called as a key
    value: Any  # a scalar, or a list or dict of nodes


class _Composer:
    """Values from the parser's events. PyYAML's own composer has no limits, and lets a duplicate key pass."""

    def __init__(self, text: str, origin: Origin) -> None:
        self.block_scalars: list[tuple[int, yaml.Mark]] = []  # the line of each header, and the end
        self._text, self._origin = text, origin
        self._events: Iterator[Any] = yaml.parse(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
        self._anchors: dict[str, _Node] = {}
        self._nodes = 0

    def read(self) -> Value:
        found = None
        starts: Iterator[Any] = (each for each in self._events if isinstance(each, yaml.DocumentStartEvent))
        for line in (start.start_mark.line for start in starts):
            value = copy_tree(self._compose(next(self._events), 0), self._origin, self._unwrap)
            if found is not None and value is not None:
                raise self._origin.line_error(line, "a second YAML document starts here. Keep one to a file.")
            found = value if found is None else found
        return found

    def _compose(self, event: Any, depth: int) -> _Node:
        line, start, end = event.start_mark.line, event.start_mark.index, event.end_mark
        self._count(1, depth, line)
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                problem = f"*{event.anchor} refers to no complete anchor above it"
                raise self._origin.line_error(line, f"{problem}. Quote a pattern that starts with *.")
            return self._anchors[event.anchor]
        if isinstance(event, yaml.ScalarEvent):
            is_text = event.style or event.tag == "tag:yaml.org,2002:str"
            node = _Node(line, event.value, event.value if is_text else scalar(event.value))
            self.block_scalars += [(line, end)] if event.style in ("|", ">") else []
        else:
            children = []
            while type(last := next(self._events)) not in (yaml.SequenceEndEvent, yaml.MappingEndEvent):
                children.append(self._compose(last, depth + 1))
            # It may be a key, as in a template's `{{ name }}`.
            text = " ".join(self._text[start : last.end_mark.index][:80].split())
            is_mapping = isinstance(event, yaml.MappingStartEvent)
            node = _Node(line, text, self._merged(children) if is_mapping else children)
        # An anchor counts once its value is complete, so it can be used again but cannot contain itself.
        self._anchors[event.anchor] = node
        return node

    def _merged(self, keys_and_values: list[_Node]) -> dict[str, _Node]:
        own: dict[str, _Node] = {}
        inherited: dict[str, _Node] = {}
        for (line, name, _), node in zip(keys_and_values[::2], keys_and_values[1::2], strict=True):
            if name in own:
                problem = f"duplicate key {shown(name)}; it is also on line {own[name].line + 1}."
                raise self._origin.line_error(line, problem)
            if name != "<<":
                own[name] = node._replace(line=line)
                continue
            for base in node.value if isinstance(node.value, list) else [node]:
                if not isinstance(base.value, dict):
                    raise self._origin.line_error(line, "<< takes a mapping, or a list of mappings.")
                self._count(len(base.value), 0, line)
                inherited = base.value | inherited
        return inherited | own

    def _unwrap(self, node: _Node, path: KeyPath) -> object:
        self._origin.lines[path] = node.line + 1
        return node.value

    def _count(self, nodes: int, depth: int, line: int) -> None:
        self._nodes += nodes
        if problem := excess(self._nodes, depth):
            raise self._origin.line_error(line, problem)
