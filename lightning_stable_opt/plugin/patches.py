"""Wrapping methods of a Trainer's plugins for the length of one fit.

Callback hooks cannot bracket backward with a `finally`, run in an order that the user chooses, and are
taken away by the Tuner. A wrapper on the plugin's instance has none of these faults.
"""

from collections.abc import Callable


class _Wrapper:
    def __init__(self, inner: Callable[..., object], was_own: bool, around: Callable[..., object]) -> None:
        self.inner = inner
        self.was_own = was_own
        self.around: Callable[..., object] | None = around

    def __call__(self, *args: object, **kwargs: object) -> object:
        if self.around is None:
            return self.inner(*args, **kwargs)
        return self.around(self.inner, *args, **kwargs)


class Patches:
    """A set of wrappers. Sets may wrap the same method, and be removed in any order."""

    def __init__(self) -> None:
        self._made: list[tuple[object, str, _Wrapper]] = []

    def wrap(self, owner: object, name: str, around: Callable[..., object]) -> None:
        """Have `owner.name(*args)` call `around(original, *args)`."""
        wrapper = _Wrapper(getattr(owner, name), name in vars(owner), around)
        setattr(owner, name, wrapper)
        self._made.append((owner, name, wrapper))

    def wrap_innermost(self, owner: object, name: str, around: Callable[..., object]) -> None:
        """As `wrap`, but inside the wrappers that are there already."""
        if not isinstance(lowest := getattr(owner, name), _Wrapper):
            self.wrap(owner, name, around)
            return
        while isinstance(lowest.inner, _Wrapper):
            lowest = lowest.inner
        wrapper = _Wrapper(lowest.inner, lowest.was_own, around)
        lowest.inner, lowest.was_own = wrapper, True
        self._made.append((owner, name, wrapper))

    def remove(self) -> None:
        while self._made:
            owner, name, wrapper = self._made.pop()
            wrapper.around = None
            while isinstance(top := vars(owner).get(name), _Wrapper) and top.around is None:
                if top.was_own:
                    setattr(owner, name, top.inner)
                else:
                    delattr(owner, name)
