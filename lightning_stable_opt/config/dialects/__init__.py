"""How other projects spell things. The rest of the package sees only the translation.

| Project      | Recognised by                                                    |
|--------------|------------------------------------------------------------------|
| Hydra        | `_target_`                                                       |
| torchtune    | `_component_`, top-level `optimizer_in_bwd`                      |
| LightningCLI | `class_path`                                                     |
| many others  | `type`, `target` or `class`; arguments under `args` or `params`  |
| ModernBERT   | `optimizer.log_grad_norm`; otherwise it is our own form          |
| solo-learn   | see `solo_learn.py`                                              |
| timm         | see `timm.py`                                                    |
"""

from collections.abc import Container

from lightning_stable_opt.config.source.section import Section

SELECTORS = ("name", "_target_", "_component_", "class_path")
# These count only where none of the above is given, since a class may have arguments of these names.
_PLAIN_SELECTORS = ("type", "target", "class", "class_name")
_HYDRA_SWITCHES = ("_partial_", "_convert_", "_recursive_")
_CLI_ARGUMENTS = ("init_args", "dict_kwargs")
_ARGUMENTS = ("args", "params", "init_args")
_CLI_ADVICE = (
    " If LightningCLI's command line set this key, it has dropped the section's others: "
    "pass such changes to load_config as overrides."
)


def selector_of(values: Container[str]) -> str | None:
    return next((key for key in (*SELECTORS, *_PLAIN_SELECTORS) if key in values), None)


def is_name(section: Section, selector: str) -> bool:
    """Whether the selector may hold one of our own names, and not only a class."""
    return selector in ("name", "type") and "." not in section.text(selector)


def split_selector(section: Section) -> tuple[str, Section]:
    """The key that says what to build, and all the other keys in one flat section."""
    selectors = [key for key in SELECTORS if key in section.values]
    if len(selectors) > 1:
        raise section.error(selectors[0], f"give either {selectors[0]} or {selectors[1]}, not both.")
    if (selector := selector_of(section.values)) is None:
        section.refuse_near_misses(SELECTORS, cutoff=0.7)
        # jsonargparse replaces a nested mapping by the one key that the command line gives, as text.
        from_cli = len(section.values) == 1 and all(isinstance(v, str) for v in section.values.values())
        advice = _CLI_ADVICE if from_cli and section.origin.name == "optimizer_config" else ""
        raise section.error(
            None, f"say what to build: add 'name', or a class as {', '.join(SELECTORS[1:])} or type.{advice}"
        )
    rest = section.without(selector)
    if selector == "class_path":
        rest = flatten(rest, *_CLI_ARGUMENTS)
    elif containers := [key for key in _ARGUMENTS if isinstance(rest.values.get(key), dict)]:
        rest = flatten(rest, *containers)
    if selector in _PLAIN_SELECTORS and isinstance(rest.values.get("kwargs"), dict):
        rest = flatten(rest, "kwargs")  # Beside `name`, this key is solo-learn's.
    if selector == "_target_":
        # Hydra files mark what the program passes in with ???.
        rest = rest.without(*_HYDRA_SWITCHES).without_unset("params", "optimizer")
    return selector, rest


def flatten(section: Section, *containers: str) -> Section:
    """Lift the keys of nested mappings into the section. Errors still name the place where each stands."""
    values = dict(section.without(*containers).values)
    moved = dict(section.moved)
    for container in containers:
        nested = section.section(container)
        for key, value in nested.values.items():
            if key in values:
                raise nested.error(key, f"duplicate key: it is also given outside {container}.")
            values[key], moved[key] = value, (*nested.path, key)
    flat = Section(values, section.path, section.origin, moved)
    flat.refuse_near_misses(containers, cutoff=0.8)
    return flat
