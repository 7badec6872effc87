"""How other projects spell things. The rest of the package sees only the translation.

| Project      | Recognised by                                                    |
|--------------|------------------------------------------------------------------|
| Hydra        | `_target_`                                                       |
| torchtune    | `_component_`, top-level `optimizer_in_bwd`                      |
| LightningCLI | `class_path`                                                     |
| ModernBERT   | `optimizer.log_grad_norm`; otherwise it is our own form          |
| solo-learn   | see `solo_learn.py`                                              |
| timm         | see `timm.py`                                                    |
"""

from omegaconf import MISSING

from lightning_stable_opt.config.source.section import Section

SELECTORS = ("name", "_target_", "_component_", "class_path")
_HYDRA_SWITCHES = ("_partial_", "_convert_", "_recursive_")
_CLI_ARGUMENTS = ("init_args", "dict_kwargs")


def split_selector(section: Section) -> tuple[str, Section]:
    """The key that says what to build, and all the other keys in one flat section."""
    selectors = [key for key in SELECTORS if key in section.values]
    if len(selectors) > 1:
        raise section.error(selectors[0], f"give either {selectors[0]} or {selectors[1]}, not both.")
    if not selectors:
        section.refuse_near_misses(SELECTORS, cutoff=0.7)
        raise section.error(None, f"say what to build, with one of the keys {', '.join(SELECTORS)}.")
    selector = selectors[0]
    rest = section.without(selector)
    if selector == "class_path":
        rest = flatten(rest, *_CLI_ARGUMENTS)
    elif selector == "_target_":
        # Hydra files mark what the program passes in with ???.
        passed_in = [key for key in ("params", "optimizer") if rest.values.get(key) in (MISSING, None)]
        rest = rest.without(*_HYDRA_SWITCHES, *passed_in)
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
            values[key], moved[key] = value, (container, key)
    flat = Section(values, section.path, section.origin, moved)
    flat.refuse_near_misses(containers, cutoff=0.8)
    return flat


def is_cosine_function(section: Section, selector: str) -> bool:
    """torchtune's schedule, and the one in transformers that it follows, are functions, not classes."""
    parts = section.text(selector).split(".")
    return parts[0] in ("torchtune", "transformers") and parts[-1] == "get_cosine_schedule_with_warmup"
