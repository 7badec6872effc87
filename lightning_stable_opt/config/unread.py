"""Keys that we do not read, but that look like training settings. A run must not go without them in silence.

They get a warning, or a refusal where they seem to stand for a section of ours.
A key is judged by its words, so that one rule covers `lr_warmup_steps`, `warmup_ratio` and `numWarmupIters`.
"""

import re
from collections.abc import Callable, Collection, Iterator
from fnmatch import fnmatchcase
from typing import Any, NamedTuple, NoReturn

import torch

from lightning_stable_opt._messages import first_few, warn
from lightning_stable_opt.config import classes, errors
from lightning_stable_opt.config.errors import KeyPath, dotted, folded
from lightning_stable_opt.config.schema import SECTIONS, SWITCHES, TOP_LEVEL_KEYS, Config, Entry, Unread
from lightning_stable_opt.config.source import Document, is_number, parsed, scalar, value_at, walk
from lightning_stable_opt.optim.base import SETTINGS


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
_OUR_KEYS = {**dict.fromkeys(SWITCHES, "switch"), "filter_bias_norm_wd": "rate"}
_SECTION_KINDS = {key: "optimizer" if key.startswith("optimizer") else "schedule" for key in SECTIONS}
_NAMES_OPTIMIZER = "opt, optim, optimi?er"
_TIMM_SCHEDULES = {"cosine": "cosine_with_warmup", "poly": "polynomial_with_warmup"}


def find_unread(document: Document, entries: Collection[Entry]) -> tuple[Unread, ...]:
    arguments = [item for entry in entries for item in classes.arguments_of(entry.optimizer).items()]
    arguments += [item for entry in entries for g in entry.optimizer.groups for item in g.arguments.items()]
    written = [(at[-1], node) for key in SECTIONS for at, node in walk(document.resolved.get(key), (key,))]
    in_effect = [*arguments, *written, *(("interval", e.scheduler.interval) for e in entries if e.scheduler)]
    holding = dict([("grad_norms", True), *in_effect, *document.resolved.items()])
    found = []
    for path, value, kind in _keys_outside(document, {*document.places.values(), *document.strays}):
        if (key := path[-1]) in _OUR_KEYS:
            differs = isinstance(value, bool | dict) and value != holding.get(key, False)
            kind = _OUR_KEYS[str(key)] if differs else None
        elif kind not in ON_THE_TRAINER and (not kind or any(_repeats(key, value, *o) for o in in_effect)):
            kind = "rate" if _contradicts(path, value, arguments) else None
        if kind:
            found.append(Unread(dotted(path), kind, value if is_number(value) else None))
    return tuple({each.key: each for each in (*found, *_in_defaults(document), *document.unread)}.values())


def _words(key: object) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", str(key)[:200])]


def mentions(key: object, phrases: str) -> bool:
    """Whether the key's words include one of the phrases, in which `*` stands for anything."""
    text = f" {' '.join(_words(key))} "
    return any(fnmatchcase(text, f"* {phrase} *") for phrase in phrases.split(", "))


def _repeats(key: object, value: Any, our_key: object, ours: Any) -> bool:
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
    topics = {next((topic for topic in _TOPICS if mentions(each, topic)), None) for each in (key, our_key)}
    return is_number(amount) and value == amount and len(topics) == 1


def _keys_outside(document: Document, used: set[KeyPath]) -> Iterator[tuple[KeyPath, Any, str | None]]:
    """The keys that are not `used`, each with its value and its kind. A setting's own keys are left out."""
    closed, referred_to = {*used, ("defaults",), ("hydra",)}, document.referred_to
    for path, node in walk(document.whole):
        if not path or any(path[:length] in closed for length in range(len(path) + 1)):
            continue
        value = parsed(node)
        is_apart = any(mentions(part, _OTHER_SUBJECTS) for part in path)
        kind = None if is_apart or any(at[: len(path)] == path for at in used) else kind_of(path[-1], value)
        # What our sections refer to with ${...} is in effect, wherever it stands.
        is_read = path[-1] in referred_to or (kind and isinstance(value, dict) and referred_to & value.keys())
        if kind or is_read:
            closed.add(path)
        if not is_read and not (isinstance(node, str) and "${" in node):
            yield path, value, kind


def kind_of(key: object, value: Any) -> str | None:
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


def _argument_meant(key: object, keywords: Collection[str]) -> tuple[str | None, int | None]:
    """The optimizer's argument that a key such as `adam_epsilon` stands for. For `beta_2`, also its index."""
    name = re.sub("^(optimi[sz]er|optim|opt|adamw?|sgd)", "", folded(str(key)))
    if name in ("beta1", "beta2") and "betas" in keywords:
        return "betas", int(name[-1]) - 1
    spellings = {folded(each): each for each in keywords if each not in SETTINGS}
    name = folded(errors.OTHER_NAMES.get(name, name.replace("epsilon", "eps")))
    return spellings.get(folded(str(key))) or spellings.get(name), None


def _contradicts(path: KeyPath, value: object, arguments: list[tuple[str, object]]) -> bool:
    """Whether the key is one of the optimizer's arguments, with another value than those in effect."""
    argument, index = _argument_meant(path[-1], {name for name, _ in arguments})
    if not argument or any(mentions(part, f"{_OTHER_SUBJECTS}, *norm*, bn") for part in path[:-1]):
        return False
    ours = [list(v) if isinstance(v, tuple) else v for name, v in arguments if name == argument]
    ours = ours if index is None else [v[index] for v in ours if isinstance(v, list) and v[index:]]
    is_set = isinstance(value, int | float | str | list) and value not in (-1, "", "???")
    return is_set and "${" not in str(value) and value not in ours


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


def refuse_near_misses(document: Document, path: KeyPath) -> None:
    """Refuse a misspelt key, which would be skipped in silence. Beside the real section it is only unread.

    The value must look like ours too, since `grad_norm: 1.0` and `optimize: true` are the user's own.
    """
    siblings = value_at(document.whole, path)
    for key, value in siblings.items():
        if (*path, key) == document.home[: len(path) + 1]:
            continue
        # So are `optimizer_d`, `optimizer2` and `wd_scheduler`.
        words = re.findall(r"[a-z]+|\d+", key.lower())
        if key in TOP_LEVEL_KEYS or (len(words) > 1 and {"optimizer", "scheduler"} & set(words)):
            match = next((ours for ours in TOP_LEVEL_KEYS if folded(ours) == folded(key)), None)
        elif folded(key) == "gradientnorms" and isinstance(value, dict | bool):
            match = "grad_norms"  # mistaken for the prefix of the logged keys
        elif isinstance(value, dict) or (isinstance(value, str) and value.startswith("${")):
            match = errors.nearest(key, SECTIONS + SWITCHES, cutoff=0.82)
        elif isinstance(value, bool | str) and isinstance(parsed(value), bool):
            match = errors.nearest(key, SWITCHES, cutoff=0.82)
        else:
            match = errors.nearest(key, ["max_duration"], cutoff=0.9)
        kind = _SECTION_KINDS.get(match or "")
        is_second = kind and any(siblings.get(ours) for ours in SECTIONS if _SECTION_KINDS[ours] == kind)
        if kind and is_second and folded(key) != folded(match or ""):
            document.unread += [Unread(dotted((*path, key)), kind)] if value else []
        elif match == "memory_report" != key:  # Files with such a key of their own loaded before we had it.
            document.unread.append(Unread(f"{dotted((*path, key))} (ours is {match})", "switch"))
        elif match not in (None, key):
            raise document.origin.error(
                (*path, key), f"unknown key. Did you mean '{match}'? If the key is your own, rename it."
            )


def refuse_absence(document: Document) -> NoReturn:
    """The file has no section for the optimizer, or several nested ones."""
    keys = ((path, value) for path, value in walk(document.whole) if path and path[0] != "defaults" and value)
    alike = {path: value for path, value in keys if mentions(path[-1], _NAMES_OPTIMIZER)}
    mappings = {path: value for path, value in alike.items() if isinstance(value, dict)}
    sections = [at for at, own in mappings.items() if at[-1] == "optimizer" or classes.is_optimizer(own)]
    names = [path for path, value in alike.items() if isinstance(value, str)]
    if len(names) == 1 and not sections:
        refuse_flat_form(document, names[0], str(alike[names[0]]))
    settings = (path for path, _, kind in _keys_outside(document, set()) if kind)
    found = first_few(map(dotted, sections or dict.fromkeys([*alike, *settings])), 10)
    problem = "there is no top-level 'optimizer' section, such as {name: adamw, lr: 1e-3}."
    advice = "Write one, with any 'scheduler' beside it, or list several under 'optimizers'."
    raise document.origin.error((), f"{problem} {advice}" + (found and f" Not guessed at: {found}."))


def refuse_flat_form(document: Document, path: KeyPath, name: str) -> NoReturn:
    """The keys around an optimizer's mere name lean on some script's defaults, so they are only shown."""
    beside = value_at(document.whole, path[:-1])
    given = document.whole | (beside if isinstance(beside, dict) else {})
    block = _in_timms_terms(given) if path == ("opt",) else {"optimizer": {"name": name}}
    optimizer: dict[str, Any] = block["optimizer"]
    advice = "Write them at the top level, with any warm-up or schedule under 'scheduler'."
    if "scheduler" in block:
        advice += " Unlike in timm's flat form, the warm-up starts from 0, and the whole decay follows it."
    target = classes.optimizers_by_name().get(folded(optimizer["name"]))
    if target is None and "." not in name:
        optimizer["name"], advice = "???", f"{advice} For ???, give the import path of {name[:80]}."
    keywords = classes.keywords_of(target or torch.optim.AdamW)
    betas: list[object] = [0.9, 0.999]
    for key, value in given.items():
        argument, index = _argument_meant(key, keywords)
        if argument and index is not None:
            betas[index], value = value, betas
        if argument and value is not None:
            optimizer[argument] = value
    raise document.origin.error(path, f"the settings around this name are not read. {advice}", block)


def _in_timms_terms(flat: dict[str, object]) -> dict[str, dict[str, Any]]:
    """Our sections, with what timm's script does by default."""
    block: dict[str, dict[str, Any]] = {"optimizer": {"name": flat["opt"], "filter_bias_norm_wd": True}}
    if (name := folded(str(flat["opt"]))) in ("sgd", "momentum", "nesterov"):
        block["optimizer"].update(name="sgd", momentum=0.9, nesterov=name != "momentum")
    if named := _TIMM_SCHEDULES.get(str(flat.get("sched"))):
        lengths = {"t_warmup": flat.get("warmup_epochs"), "t_max": flat.get("epochs")}
        block["scheduler"] = {"name": named, **{key: f"{count}ep" for key, count in lengths.items() if count}}
        if is_number(floor := flat.get("min_lr")) and is_number(peak := flat.get("lr")) and peak:
            block["scheduler"]["alpha_f"] = round(floor / peak, 8)
    return block
