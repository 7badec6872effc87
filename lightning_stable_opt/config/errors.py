"""The one exception of this package, and the parts that its messages are made of."""

import difflib
import reprlib
from collections.abc import Iterable
from dataclasses import dataclass, field

import yaml

KeyPath = tuple[str | int, ...]

_short = reprlib.Repr()
_short.maxstring = _short.maxother = 80
shown = _short.repr
OTHER_NAMES = {"learningrate": "lr", "wd": "weight_decay", "params": "groups", "paramgroups": "groups"}
_DEFAULTS_ADVICE = " The 'defaults' list is not followed: if you need it, pass what Hydra composes."


class ConfigError(ValueError):
    """A configuration cannot be used. The message names the file, the key or line, and the remedy."""


class MissingSourceError(ConfigError):
    """There is nothing to read, so a copy from a checkpoint may stand in."""


@dataclass
class Origin:
    """Where the values of a configuration were written."""

    name: str
    lines: dict[KeyPath, int] = field(default_factory=dict)
    overridden: set[KeyPath] = field(default_factory=set)
    has_defaults: bool = False  # Hydra's list of other files to include

    def locate(self, path: KeyPath) -> str:
        """For example `run.yaml, line 7: optimizer.groups[0].lr`."""
        prefixes = [path[:length] for length in range(len(path), 0, -1)]
        line = next((self.lines[prefix] for prefix in prefixes if prefix in self.lines), None)
        place = self.name
        if self.overridden.intersection(prefixes):
            place += ", override"
        elif line is not None:
            place += f", line {line}"
        return f"{place}: {dotted(path)}" if path else place

    def error(self, path: KeyPath, problem: str, to_paste: dict | None = None) -> ConfigError:
        problem += _DEFAULTS_ADVICE if self.has_defaults else ""
        if to_paste:
            lines = yaml.safe_dump(to_paste, sort_keys=False, default_flow_style=None, allow_unicode=True)
            problem += f"\n\n{lines}"
        return ConfigError(f"{self.locate(path)}: {problem}")

    def line_error(self, index: int, problem: str | None) -> ConfigError:
        """For a fault in the text itself, at a line counted from 0."""
        return ConfigError(f"{self.name}, line {index + 1}: {problem}")


def dotted(path: KeyPath) -> str:
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path).lstrip(".")[:200]


def folded(name: str) -> str:
    """The form in which names are compared: letter case, `_` and `-` make no difference."""
    return name.lower().replace("_", "").replace("-", "").replace(" ", "")


def nearest(word: str, choices: Iterable[str], cutoff: float) -> str | None:
    """The choice that looks most like `word`, if their likeness from 0 to 1 reaches `cutoff`."""
    by_folded = {folded(choice): choice for choice in choices}
    matches = difflib.get_close_matches(folded(word[:200]), by_folded, n=1, cutoff=cutoff)
    return by_folded[matches[0]] if matches else None


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence to append to the message about a wrong word; empty where no choice is close."""
    choices = list({folded(choice): choice for choice in choices}.values())
    # A name cut short, such as `cosine` or `CosLR`, more likely means one that begins so.
    stem = folded(word.removesuffix("LR"))
    longer = [each for each in choices if len(word) > 3 and len(stem) > 2 and folded(each).startswith(stem)]
    matches = [each for each in choices if each == OTHER_NAMES.get(folded(word))]
    matches = matches or sorted(longer, key=lambda each: len(folded(each)))[:3]
    quoted = [f"'{each}'" for each in matches or [nearest(word, choices, 0.8) or ""] if each]
    return f" Did you mean {' or '.join(quoted)}?" if quoted else ""


def first_line(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0][:400].rstrip(".")
