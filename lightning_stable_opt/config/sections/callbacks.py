"""The `gradient_release` and `grad_norms` keys: each a switch, or the arguments of its callback."""

from lightning_stable_opt.config.schema import CallbackConfig
from lightning_stable_opt.config.source import Document
from lightning_stable_opt.config.source.section import Section, is_number

# This layer cannot import the callbacks. A test keeps these in step with their signatures.
RELEASE_FLAGS = ("exact", "strict", "two_pass", "optimizer_accumulation", "log_norms")
RELEASE_KEYS = (*RELEASE_FLAGS, "harmless_hooks")
MONITOR_KEYS = ("per_layer", "spike_threshold", "prefix")


def read_callbacks(document: Document, optimizer: Section) -> tuple[CallbackConfig, CallbackConfig]:
    """Our own keys win over torchtune's and ModernBERT's, so that an override of ours always works."""
    top = document.read("gradient_release", "optimizer_in_bwd", "grad_norms")
    for name, keys in (("gradient_release", RELEASE_KEYS), ("grad_norms", MONITOR_KEYS)):
        document.warn_of_strays(top.path_to(name), keys)
    enabled, section = _switch(
        (top, "gradient_release"), (top, "optimizer_in_bwd"), (optimizer, "gradient_release")
    )
    release = CallbackConfig(bool(enabled), _release_arguments(section), enabled is not None)

    enabled, section = _switch((top, "grad_norms"), (optimizer, "log_grad_norm"))
    by_default = bool(release.arguments.get("log_norms", True))
    monitors = by_default if enabled is None else enabled
    return release, CallbackConfig(monitors, _monitor_arguments(section), enabled is not None)


def _switch(*places: tuple[Section, str]) -> tuple[bool | None, Section]:
    """True, False or None by the first place that has a value, and the arguments given there."""
    section, key = next((place for place in places if place[1] in place[0]), places[0])
    value = section.get(key) if key in section.values else None
    if isinstance(value, dict):
        return True, section.section(key)
    if value is not None and not isinstance(value, bool):
        raise section.expected(key, "true, false or a mapping of arguments")
    return value, section.without(key).section(key)


def _release_arguments(section: Section) -> dict[str, object]:
    section.allow_only(RELEASE_KEYS)
    arguments: dict[str, object] = {key: section.flag(key) for key in RELEASE_FLAGS if key in section.values}
    if arguments.get("exact") is False:
        for other in filter(arguments.get, ("two_pass", "optimizer_accumulation")):
            raise section.error(
                other, f"choose either exact: false or {other}: true. They solve the same problem."
            )
    if "harmless_hooks" in section:
        arguments["harmless_hooks"] = section.texts("harmless_hooks")
    return arguments


def _monitor_arguments(section: Section) -> dict[str, object]:
    section.allow_only(MONITOR_KEYS)
    arguments: dict[str, object] = {key: section.get(key) for key in section.values}
    per_layer = arguments.get("per_layer", False)
    if not isinstance(per_layer, bool) and not (isinstance(per_layer, int) and per_layer > 0):
        raise section.expected("per_layer", "true, false or a module depth from 1 up")
    threshold = arguments.get("spike_threshold")
    if threshold is not None and not (is_number(threshold) and threshold > 0):
        raise section.expected("spike_threshold", "a number above 0, or null")
    if "prefix" in arguments:
        arguments["prefix"] = section.text("prefix")
    return arguments
