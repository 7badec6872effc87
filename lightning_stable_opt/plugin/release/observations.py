"""What watching has taught about this model's steps, and when another step needs watching."""

from collections import Counter
from dataclasses import dataclass, field
from enum import Enum, auto

import torch
from torch import Tensor

from lightning_stable_opt.backward.aliasing import Extents, sharing_a_version
from lightning_stable_opt.backward.collectors import units_of
from lightning_stable_opt.backward.graph import Survey

_MOST_WATCHES = 8  # a graph that grows with its input would otherwise be watched again and again


class Problem(Enum):
    GRADIENT_USE = auto()  # with the code that reached for a gradient
    EARLY_USE = auto()  # with what was used between backward and the step
    IN_PARTS = auto()  # with a parameter whose gradient is not final when it first arrives
    UNREPEATABLE = auto()  # a second backward gave other gradients
    READS_LAST_GRADIENTS = auto()  # so they may not be cleared ahead of the forward
    CALLS_CLOSURE = auto()  # with the `optimizer_step` that does so
    UNKNOWN_FSDP = auto()  # with the private name that this torch lacks


@dataclass
class Observations:
    problems: dict[Problem, str] = field(default_factory=dict)
    read_late: set[int] = field(default_factory=set)  # ids of weights that must wait until backward ends
    generators: set[torch.Generator] = field(default_factory=set)  # that backward draws from
    sharing_a_version: set[int] = field(default_factory=set)
    units: dict[int, list[Tensor]] = field(default_factory=dict)  # of FSDP2, by each parameter's id
    had_all_gradients: bool = False  # the resumed run held them, so one watched step fits in memory
    keeps_old_rule: bool = False  # the run began under version 0.2.0, which did not compress
    has_marks: bool = False  # a backward has been marked with `releasing`
    _extents: dict[str, tuple[list[int], Extents]] = field(default_factory=dict)
    _watched: dict[int, Counter[str]] = field(default_factory=dict)  # by optimizer
    _watches: int = 0

    def note(self, problem: Problem, detail: str) -> bool:
        """Returns whether the problem is new."""
        is_new = problem not in self.problems
        self.problems.setdefault(problem, detail)
        return is_new

    def note_gradient_use(self, place: str) -> bool:
        self.note(Problem.READS_LAST_GRADIENTS, place)
        return self.note(Problem.GRADIENT_USE, place)

    def note_parameters(self, model: torch.nn.Module, params: list[Tensor]) -> None:
        self.sharing_a_version = sharing_a_version(model)
        try:
            self.units |= units_of(model, params)
        except AttributeError as error:
            self.note(Problem.UNKNOWN_FSDP, str(error))

    def needs_watching(self, optimizer: object, graph: Survey) -> bool:
        """The first step does, and one whose graph hides more than any that was watched."""
        before = self._watched.get(id(optimizer))
        return before is None or (self._watches < _MOST_WATCHES and bool(graph.opaque - before))

    def note_watched(self, optimizer: object, graph: Survey) -> None:
        self._watched[id(optimizer)] = self._watched.get(id(optimizer), Counter()) | graph.opaque
        self._watches += 1
        self.had_all_gradients = False

    def extents_of(self, tensors: list[Tensor], purpose: str = "") -> Extents:
        """They are worked out again only when a tensor has moved."""
        plain = [
            each for each in tensors if type(each) in (torch.nn.Parameter, Tensor) and not each.is_sparse
        ]
        addresses = [*map(id, tensors), *map(Tensor.data_ptr, plain)]
        if purpose not in self._extents or self._extents[purpose][0] != addresses:
            self._extents[purpose] = addresses, Extents(tensors)
        return self._extents[purpose][1]
