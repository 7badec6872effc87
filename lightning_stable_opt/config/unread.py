"""Keys that we do not read, but that look like training settings. A run must not go without them in silence.

A key is judged by its words, so that one rule covers `lr_warmup_steps`, `warmup_ratio` and `numWarmupIters`.
"""

import re
from collections.abc import Callable, Collection, Iterator
from fnmatch import fnmatchcase
from typing import Any, NamedTuple, cast

from lightning_stable_opt._messages import warn
from lightning_stable_opt.config.classes import arguments_of
from lightning_stable_opt.config.errors import OTHER_NAMES, KeyPath, dotted, first_few, folded
from lightning_stable_opt.config.schema import SECTIONS, SWITCHES, Config, Entry, Unread, Value
from lightning_stable_opt.config.source import Document, is_number, parsed
from lightning_stable_opt.config.source.tree import walk
from lightning_stable_opt.config.source.yaml_text import scalar
from lightning_stable_opt.optim.base import SETTINGS

_Pairs = Collection[tuple[object, object]]


class _Kind(NamedTuple):
    remedy: str
    phrases: str = ""  # A key of this kind mentions one of these,
    words: str = ""  # and has no words but these.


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
        "Only one 'optimizer' is built: for several, use 'optimizers'.",
        "optim*",
        f"optimizer optimizers optimiser optim {_MODELS} {_FORMS}",
    ),
    "schedule": _Kind(
        "A warm-up or schedule goes in 'scheduler', as in {name: cosine_with_warmup, t_warmup: 100}.",
        "warm up*, warmup, cool down, cooldown, sched*, milestones, eta min, decay step*, decay epoch*, "
        "decay iter*, min lr, min learning, final lr, final learning, end lr, end learning, lr min, "
        "lr final, lr end, lr decay, lr gamma, lr policy, lr drop, lr step*, lr conf*",
        "warmup warm up cooldown cool down scheduler schedulers schedule sched min final end start decay "
        f"gamma milestones factor eta drop size linear cosine {_RATE} {_LENGTHS} {_MODELS} {_FORMS}",
    ),
    "rate": _Kind(
        "Rates, decay and the optimizer's other arguments go in 'optimizer'.",
        "lr, wd, learning rate, weight decay, layer decay, *wise decay, adam*",
        f"{_RATE} base max peak init initial weight layer layerwise wise decay wd mult multiplier scale "
        f"adam adamw beta betas eps epsilon {_MODELS}",
    ),
    "clipping": _Kind(
        "Clipping is the Trainer's: pass it gradient_clip_val.",
        "grad* clip*, grad* norm, max* grad*, clip* grad*, clip* norm, max* norm, clipping threshold",
        f"{_GRADIENT} clip clipping max norm val value threshold global",
    ),
    "accumulation": _Kind(
        "Accumulation is the Trainer's: pass it accumulate_grad_batches.",
        "accum*, grad acc",
        f"{_GRADIENT} acc accum accumulate accumulation accumulative counts freq every {_LENGTHS}",
    ),
    "switch": _Kind("Switches such as gradient_release and reset_time go at the top level."),
    "label": _Kind("A group's name is only its label: for another optimizer, use 'optimizers'."),
    "defaults": _Kind("'defaults' is not followed: compose the file with Hydra and pass the result."),
}
ON_THE_TRAINER = ("clipping", "accumulation")
# Under a key with such a word, a warm-up or a schedule is not the optimizer's.
_OTHER_SUBJECTS = (
    "hydra, profil*, bench*, *loader, data*, aug*, transform, transforms, ema, swa, teacher, loss*, noise, "
    "diffusion, sampl*, logg*, sweep*, prun*, averaging, plugin, plugins"
)
_NOISE_SCHEDULERS = ("ddpm", "ddim", "diffus", "euler")
# Two keys with equal numbers say the same if the first of these that they have is the same.
_TOPICS = ("*warm*", "layer*", "weight*, wd", "min, final, end", "gamma", "lr, rate")
_OFF = (None, False, 0, -1, "", "constant", "???")


def find_unread(document: Document, entries: Collection[Entry]) -> tuple[Unread, ...]:
    arguments = [item for entry in entries for item in arguments_of(entry.optimizer).items()]
    arguments += [item for entry in entries for g in entry.optimizer.groups for item in g.arguments.items()]
    written = [
        (path[-1], node) for key in SECTIONS for path, node in walk(document.resolved.get(key), (key,))
    ]
    in_effect = [*arguments, *written, *(("interval", e.scheduler.interval) for e in entries if e.scheduler)]
    used = {*document.places.values(), *document.strays}
    # What our sections refer to with ${...} is in effect, wherever it stands.
    found = {
        path: Unread(dotted(path), kind, value if is_number(value) else None)
        for path, kind, value in _settings(document.whole, (), used, document.referred_to)
        if kind in ON_THE_TRAINER or not any(_repeats(path[-1], value, *ours) for ours in in_effect)
    }
    others = *_misplaced(document, {*used, *found}, in_effect, arguments), *_in_defaults(document)
    return tuple({each.key: each for each in (*found.values(), *others, *document.unread)}.values())


def _words(key: object) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", str(key)[:200])]


def mentions(key: object, phrases: str) -> bool:
    """Whether the key's words include one of the phrases, in which `*` stands for anything."""
    text = f" {' '.join(_words(key))} "
    return any(fnmatchcase(text, f"* {phrase} *") for phrase in phrases.split(", "))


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
        return value in ours and mentions(key, "beta*")
    amount = parsed(re.sub("(ba|ep|dur)$", "", ours) if isinstance(ours, str) else ours)
    return is_number(amount) and value == amount and _topic(key) == _topic(our_key)


def _topic(key: object) -> str | None:
    return next((topic for topic in _TOPICS if mentions(key, topic)), None)


def _settings(
    node: object, path: KeyPath, used: set[KeyPath], referred_to: set[str]
) -> Iterator[tuple[KeyPath, str, Value]]:
    if path in used or path == ("defaults",):
        return
    children = node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list) else ()
    for key, child in children:
        here, value = (*path, key), parsed(child)
        is_reference = isinstance(child, str) and "${" in child
        if is_reference or key in referred_to or mentions(key, _OTHER_SUBJECTS):
            continue
        kind = kind_of(key, value)
        if kind is None or any(place[: len(here)] == here for place in used):
            yield from _settings(child, here, used, referred_to)
        elif not (isinstance(value, dict) and referred_to & value.keys()):
            yield here, kind, value


def kind_of(key: object, value: Value) -> str | None:
    """Which of `KINDS` a key belongs to, unless it is switched off."""
    value, words = parsed(value), _words(key)
    fitting = (name for name, kind in KINDS.items() if words and set(words) <= set(kind.words.split()))
    name = next((name for name in fitting if mentions(key, KINDS[name].phrases)), None)
    if name is None and f" {' '.join(words)}".endswith((" lr", " learning rate", " weight decay")):
        # The rate of some part of the model, which may have any name.
        return "rate" if is_number(value) and 0 < value < 1 else None
    if name is None or value in _OFF or value in ([], {}) or (name == "accumulation" and value == 1):
        return None
    if name in ("optimizer", "schedule"):
        is_noise = any(each in str(value)[:1000].lower() for each in _NOISE_SCHEDULERS)
        return None if is_noise or (name == "optimizer" and isinstance(value, int | float)) else name
    # A rate may be a section, or a list. Clipping and accumulation need the one number to compare.
    numbers = [value] if name != "rate" else [scalar(n) if isinstance(n, str) else n for _, n in walk(value)]
    return name if any(is_number(number) and number > 0 for number in numbers) else None


def loose_settings(document: Document, kinds: Collection[str]) -> list[str]:
    """The keys of these kinds in a file that has no optimizer's section."""
    found = _settings(document.whole, (), set(), set())
    return [dotted(path) for path, kind, _ in found if kind in kinds]


def argument_meant(key: object, keywords: Collection[str]) -> tuple[str | None, int | None]:
    """The optimizer's argument that a key such as `adam_epsilon` stands for. For `beta_2`, also its index."""
    name = re.sub("^(optimi[sz]er|optim|opt|adamw?|sgd)", "", folded(str(key)))
    if name in ("beta1", "beta2") and "betas" in keywords:
        return "betas", int(name[-1]) - 1
    spellings = {folded(each): each for each in keywords if each not in SETTINGS}
    name = folded(OTHER_NAMES.get(name, name.replace("epsilon", "eps")))
    return spellings.get(folded(str(key))) or spellings.get(name), None


def _misplaced(
    document: Document, used: set[KeyPath], in_effect: _Pairs, arguments: _Pairs
) -> Iterator[Unread]:
    """Our switches and the optimizer's arguments elsewhere in the file, unless they say what holds anyway."""
    kinds = {**dict.fromkeys(SWITCHES, "switch"), "filter_bias_norm_wd": "rate"}
    holding = dict([("grad_norms", True), *in_effect, *document.resolved.items()])
    keywords = {str(name) for name, _ in arguments}
    for path, node in walk(document.whole):
        is_read = not path or path[0] in ("defaults", "hydra") or path[-1] in document.referred_to
        if is_read or any(path[: len(place)] == place for place in used):
            continue
        key, value = str(path[-1]), parsed(cast(Value, node))
        argument, index = argument_meant(key, keywords)
        if key in kinds:
            if isinstance(value, bool | dict) and value != holding.get(key, False):
                yield Unread(dotted(path), kinds[key])
        elif argument and not any(mentions(part, f"{_OTHER_SUBJECTS}, *norm*, bn") for part in path[:-1]):
            ours = [list(v) if isinstance(v, tuple) else v for name, v in arguments if name == argument]
            ours = ours if index is None else [v[index] for v in ours if isinstance(v, list) and v[index:]]
            is_set = isinstance(value, int | float | str | list) and value not in (-1, "", "???")
            if is_set and "${" not in str(value) and value not in ours:
                yield Unread(dotted(path), "rate", value if is_number(value) else None)


def _in_defaults(document: Document) -> Iterator[Unread]:
    defaults = document.whole.get("defaults")
    for item in defaults if isinstance(defaults, list) else ():
        for group, choice in item.items() if isinstance(item, dict) else [(item, True)]:
            if choice and mentions(group, "*optim*, *sched*"):
                yield Unread(f"defaults ({str(group)[:80]})", "defaults")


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
