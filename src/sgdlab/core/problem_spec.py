"""A problem as jobs and tasks refer to it."""

import pickle
from typing import Any

from sgdlab.core.problem import Problem
from sgdlab.data.prepared import Data
from sgdlab.utils.classes import load_class
from sgdlab.utils.global_state import (
    import_with_global_state,
    is_isolated,
    isolate_global_state,
    set_global_state,
)
from sgdlab.utils.inline_classes import copy_inline_instance, get_display_name, is_inline
from sgdlab.utils.records import Record
from sgdlab.utils.signatures import Signature


class ProblemSpec(Record):
    """A problem's class and arguments, with digests of all else that its runs depend on."""

    path: str  # the import path of the class
    args: dict[str, Any] = {}
    code: str = ""  # a digest of the class's code, without sgdlab's kernels
    files: list[str] = []
    inputs: str = ""  # a digest of `files`
    signature: Signature | None = None  # of a user's problem, as the planner measured it

    @property
    def is_built_in(self) -> bool:
        """Whether the class is part of sgdlab."""
        return self.path.startswith("sgdlab.")

    @property
    def is_inline(self) -> bool:
        """Whether `compare` received an instance, whose attributes replace `args`."""
        return is_inline(self.path)

    @property
    def display_name(self) -> str:
        """The name of the class in error messages."""
        return get_display_name(self.path)

    def build(self, *seed_labels: str | int, data: Data | None = None) -> Problem:
        """Return an instance whose random streams derive from `seed_labels`.

        It has the attributes and global settings that preparing `data` produced. Those settings
        last until the enclosing `isolate_global_state` exits.
        """
        with isolate_global_state(not (self.is_built_in or is_isolated())):
            problem = self._create_instance(has_data=data is not None)
            if data and data.attributes:
                vars(problem).update(pickle.loads(data.attributes))
            if data:
                set_global_state(data.global_state)
        vars(problem)["seed_labels"] = seed_labels  # it may be a frozen dataclass
        return problem

    def _create_instance(self, has_data: bool) -> Problem:
        problem_class: type[Problem] = load_class(self.path, self.code)
        if self.is_inline:
            # Prepared data has all attributes. A worker has no other source for them.
            return object.__new__(problem_class) if has_data else copy_inline_instance(self.path)
        if not self.is_built_in:
            import_with_global_state(self.path)
        return problem_class(**self.args)
