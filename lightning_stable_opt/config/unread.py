"""Keys that we do not read, but that look like training settings. A run must not go without them in silence.

A key is judged by its words, so that one rule covers `lr_warmup_steps`, `warmup_ratio` and `numWarmupIters`.
"""

import re
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

from lightning_stable_opt._messages import warn
from lightning_stable_opt.config.classes import NAMED_OPTIMIZERS, optimizer_names
from lightning_stable_opt.config.dialects.solo_learn import SCHEDULE_KEYS
from lightning_stable_opt.config.errors import KeyPath, dotted, first_few, folded
from lightning_stable_opt.config.schema import SECTIONS, SWITCHES, Config, Entry, Unread, Value
from lightning_stable_opt.config.source import Document
from lightning_stable_opt.config.source.section import is_number, loosened
from lightning_stable_opt.config.source.tree import walk
from lightning_stable_opt.config.source.yaml_text import scalar


class _Kind(NamedTuple):
    sign: str  # a pattern that the key's words, joined by spaces, must contain
    words: str  # the other words that it may have
    remedy: str

    def fits(self, words: str) -> bool:
        return bool(re.search(self.sign, words)) and set(words.split()) <= set(self.words.split())


_NO_KEY = "(?!)"  # for the kinds that are found in other ways
_LENGTHS = (
    "t num n step steps epoch epochs iter iters iterations updates tokens batches ratio fraction frac pct "
    "percent percentage proportion length duration period interval frequency"
)
_RATE = "lr learning rate"
_MODELS = "g d gen disc generator discriminator actor critic encoder decoder backbone head"
_FORMS = "name type class cls config cfg conf args kwargs params param init options style policy mode method"
_GRADIENT = "grad grads gradient gradients"
KINDS = {
    "optimizer": _Kind(
        r"\b(optimi[sz]ers?|optim)\b",
        f"optimizer optimizers optimiser optim {_MODELS} {_FORMS}",
        "Only one 'optimizer' is built: for several, use 'optimizers'.",
    ),
    "schedule": _Kind(
        r"warm ?up|cool ?down|sched|milestones|(min|final|end) l|eta min|decay (step|epoch|iter)"
        r"|lr (min|final|end|decay|gamma|policy|drop|step|conf)",
        "warmup warm up cooldown cool down scheduler schedulers schedule sched min final end start decay "
        f"gamma milestones factor eta drop size linear cosine {_RATE} {_LENGTHS} {_MODELS} {_FORMS}",
        "A warm-up or schedule goes in 'scheduler', as in {name: cosine_with_warmup, t_warmup: 100}.",
    ),
    "rate": _Kind(
        r"\b(lr|wd)\b|learning rate|(weight|layer|wise) decay|adam",
        f"{_RATE} base max peak init initial weight layer layerwise wise decay wd mult multiplier scale "
        f"adam adamw beta betas eps epsilon {_MODELS}",
        "Rates and decay go in 'optimizer'.",
    ),
    "clipping": _Kind(
        r"grad.*(clip|norm)|(clip|max).*(grad|norm)|clipping threshold",
        f"{_GRADIENT} clip clipping max norm val value threshold global",
        "Clipping is the Trainer's: pass it gradient_clip_val.",
    ),
    "accumulation": _Kind(
        "accum|grad acc",
        f"{_GRADIENT} acc accum accumulate accumulation accumulative counts freq every {_LENGTHS}",
        "Accumulation is the Trainer's: pass it accumulate_grad_batches.",
    ),
    "switch": _Kind(_NO_KEY, "", "Switches such as gradient_release and reset_time go at the top level."),
    "label": _Kind(_NO_KEY, "", "A group's name is only its label: for another optimizer, use 'optimizers'."),
    "defaults": _Kind(
        _NO_KEY, "", "'defaults' is not followed: compose the file with Hydra and pass the result."
    ),
}
ON_THE_TRAINER = ("clipping", "accumulation")
# Below these, a warm-up or a schedule is something else's.
_OTHER_SUBJECTS = re.compile(
    r"\b(hydra|profil\w*|bench\w*|\w*loader|data\w*|aug\w*|transforms?|ema|swa|teacher|loss\w*|noise|diffusion|"
    r"sampl\w*|logg\w*|sweep\w*|prun\w*|averaging|plugins?)\b"
)
_OFF = (None, False, 0, -1, "", "constant", "???")


def find_unread(
    document: Document, entries: Collection[Entry], lookalikes: Collection[Unread]
) -> tuple[Unread, ...]:
    in_effect = [
        (path[-1], node) for key in SECTIONS for path, node in walk(document.resolved.get(key), (key,))
    ]
    in_effect += [item for entry in entries for item in entry.optimizer.arguments.items()]
    in_effect += [("interval", entry.scheduler.interval) for entry in entries if entry.scheduler]
    used = {*document.places.values(), *document.strays}
    # What our sections refer to with ${...} is in effect, wherever it stands.
    found = [
        Unread(dotted(path), kind, value if is_number(value) else None)
        for path, kind, value in _settings(document.whole, (), used, document.referred_to)
        if kind in ON_THE_TRAINER or not any(_repeats(path[-1], value, *ours) for ours in in_effect)
    ]
    return (
        *found,
        *(each for each in lookalikes if each.key not in {other.key for other in found}),
        *_misplaced(document, used, in_effect),
        *_in_defaults(document),
        *_labels(entries),
        *_shared_schedule(document),
        *_nameless(document),
    )


def _words(key: object) -> str:
    return " ".join(re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", str(key)[:200])).lower()


def _repeats(key: object, value: Value, our_key: object, ours: Any) -> bool:
    """Whether a key says again what one of ours does, as after a YAML alias."""
    if isinstance(value, list) and isinstance(ours, tuple):
        return value == list(ours)
    if isinstance(value, str):
        is_comparable = isinstance(ours, str) and ("interval" in _words(key)) == (our_key == "interval")
        return is_comparable and folded(value) in folded(ours)
    if not is_number(value):
        return value == ours
    if isinstance(ours, tuple):
        return value in ours and "beta" in _words(key)
    amount = loosened(re.sub("(ba|ep|dur)$", "", ours) if isinstance(ours, str) else ours)
    return is_number(amount) and value == amount and _topic(key) == _topic(our_key)


def _topic(key: object) -> str | None:
    topics = ("warm", "layer", "weight|wd", "min|final|end", "gamma", "lr|rate")
    return next((topic for topic in topics if re.search(topic, _words(key))), None)


def _settings(
    node: object, path: KeyPath, used: set[KeyPath], referred_to: set[str]
) -> Iterator[tuple[KeyPath, str, Value]]:
    if path in used or path == ("defaults",):
        return
    children = node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list) else ()
    for key, child in children:
        here, value = (*path, key), loosened(child)
        is_reference = isinstance(child, str) and "${" in child
        if is_reference or key in referred_to or _OTHER_SUBJECTS.search(_words(key)):
            continue
        kind = kind_of(key, value)
        if kind is None or any(place[: len(here)] == here for place in used):
            yield from _settings(child, here, used, referred_to)
        elif not (isinstance(value, dict) and referred_to & value.keys()):
            yield here, kind, value


def kind_of(key: object, value: Value) -> str | None:
    """Which of `KINDS` a key belongs to, unless it is switched off."""
    words, value = _words(key), loosened(value)
    name = next((name for name, kind in KINDS.items() if kind.fits(words)), None)
    if name is None and re.search(r"\b(lr|learning rate|weight decay)$", words):
        # The rate of some part of the model, which may have any name.
        return "rate" if is_number(value) and 0 < value < 1 else None
    if name is None or value in _OFF or value in ([], {}) or (name == "accumulation" and value == 1):
        return None
    if name in ("optimizer", "schedule"):
        is_noise = re.search("ddpm|ddim|diffus|euler", str(value)[:1000].lower())
        return None if is_noise or (name == "optimizer" and isinstance(value, int | float)) else name
    # A rate may be a section, or a list. Clipping and accumulation need the one number to compare.
    numbers = [value] if name != "rate" else [scalar(n) if isinstance(n, str) else n for _, n in walk(value)]
    return name if any(is_number(number) and number > 0 for number in numbers) else None


def loose_settings(document: Document) -> list[str]:
    """The rates and schedules of a file that has no optimizer's section."""
    found = _settings(document.whole, (), set(), set())
    return [dotted(path) for path, kind, _ in found if kind not in ON_THE_TRAINER]


def _misplaced(
    document: Document, used: set[KeyPath], in_effect: Collection[tuple[object, object]]
) -> Iterator[Unread]:
    """Our own keys in somebody else's section, unless they say what holds anyway."""
    kinds = {**dict.fromkeys(SWITCHES, "switch"), "filter_bias_norm_wd": "rate"}
    holding = dict([("grad_norms", True), *in_effect, *document.resolved.items()])
    for path, node in walk(document.whole):
        if not path or path[-1] not in kinds or any(path[: len(place)] == place for place in used):
            continue
        key, value = str(path[-1]), scalar(node) if isinstance(node, str) else node
        is_read = key in document.referred_to or path[0] in ("defaults", "hydra")
        if isinstance(value, bool | dict) and not is_read and value != holding.get(key, False):
            yield Unread(dotted(path), kinds[key])


def _in_defaults(document: Document) -> Iterator[Unread]:
    defaults = document.whole.get("defaults")
    for item in defaults if isinstance(defaults, list) else ():
        for group, choice in item.items() if isinstance(item, dict) else [(item, True)]:
            if choice and re.search("optim|sched", str(group).lower()):
                yield Unread(f"defaults ({str(group)[:80]})", "defaults")


def _labels(entries: Collection[Entry]) -> Iterator[Unread]:
    """`groups: [{match: ..., name: muon}]` reads as if it chose that optimizer."""
    names = {folded(name) for name in (*optimizer_names(), "muon", "lion", "lamb")}
    for entry in entries:
        target = entry.optimizer.target
        own = {
            folded(target.__name__),
            *(folded(n) for n, (kind, _) in NAMED_OPTIMIZERS.items() if kind is target),
        }
        for group in entry.optimizer.groups:
            if folded(group.name) in names - own:
                yield Unread(f"the group name '{group.name}'", "label")


def _shared_schedule(document: Document) -> Iterator[Unread]:
    entries = document.resolved.get("optimizers")
    keys = {"scheduler", "lr_scheduler"}
    if isinstance(entries, dict) and all(isinstance(e, dict) and keys & e.keys() for e in entries.values()):
        for key in sorted(keys - document.referred_to):
            if document.resolved.get(key):
                yield Unread(f"{dotted(document.places[key])} (every entry has its own)", "schedule")


def _nameless(document: Document) -> Iterator[Unread]:
    """An empty `name` switches a schedule off. solo-learn's files do that on purpose, and keep their keys."""
    for path, node in walk(document.resolved):
        keys = node if path[-1:] in (("scheduler",), ("lr_scheduler",)) and isinstance(node, dict) else {}
        if (
            keys.get("name", "") is None
            and "scheduler" not in keys
            and keys.keys() - {"name", *SCHEDULE_KEYS}
        ):
            yield Unread(f"{dotted(path)} (its name is empty)", "schedule")


def warn_unless(config: Config, holds: Callable[[Unread], bool]) -> None:
    """One warning for all the unread settings, apart from those that hold by other means."""
    if not (settings := [each for each in config._unread_settings if not holds(each)]):
        return
    listed = first_few(map(str, settings), 20)
    remedies = " ".join(KINDS[kind].remedy for kind in dict.fromkeys(each.kind for each in settings))
    warn(
        f"{config.source}: these look like training settings, but are not in effect: {listed}. {remedies} "
        "If your own code applies them, leave them out of what you pass as optimizer_config."
    )
