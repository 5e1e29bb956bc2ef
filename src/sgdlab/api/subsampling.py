"""The job that prepares a problem's data, and the checks of what `Problem.data` returns."""

import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from sgdlab.core.problem_spec import ProblemSpec
from sgdlab.core.tasks import Job
from sgdlab.data.prepared import Data, Split
from sgdlab.data.splits import count_duplicates
from sgdlab.utils.digests import compute_digest
from sgdlab.utils.errors import StudyError, format_choices
from sgdlab.utils.global_state import (
    get_global_state,
    get_global_state_changes,
    isolate_global_state,
    set_global_state,
)
from sgdlab.utils.inline_classes import pickle_with_inline_classes
from sgdlab.utils.seeds import create_rng, seed_globals
from sgdlab.utils.signatures import REPLAN_ADVICE

SPLITS = ("train", "validation", "test")


def get_inherited_settings() -> dict[str, Any]:
    """Return the caller's global PyTorch settings that the runs of an inline problem inherit."""
    state = get_global_state()
    return {name: state[name] for name in ("default_dtype", "matmul_precision", "deterministic")}


class DataJob(Job):
    """Calls `Problem.data` once, for all runs on `problem`."""

    problem: ProblemSpec
    seed: int
    stamp: str = ""  # changes with the data, as far as the planner can detect

    indirect_imports: ClassVar = ("sgdlab.data.images",)  # through sgdlab.load_images

    @property
    def digest(self) -> str:
        """The digest by which training jobs identify this job's output."""
        return compute_digest(self.model_dump(mode="json"))

    def prepare(self) -> Data:
        """Return the checked splits, with the problem's attributes and chance levels."""
        import cloudpickle

        is_user_code = not self.problem.is_built_in
        with isolate_global_state(is_user_code):
            if is_user_code:  # as in a run, so that disabling it is recorded as a change
                set_global_state({"cudnn.benchmark": True})
            settings = get_inherited_settings() if self.problem.is_inline else {}
            seed_globals(int(create_rng(self.seed, "constructor", "globals").integers(2**63)))
            problem = self.problem.build(self.seed)
            initial_state = get_global_state() if is_user_code else {}
            seed_globals(int(problem.stream("data", "globals").integers(2**63)))
            splits = _convert_splits(problem.data(problem.stream("data")))
            chance = {column: float(level) for column, level in problem.chance(splits).items()}
            settings |= get_global_state_changes(initial_state) if is_user_code else {}
        duplicate_count = count_duplicates(
            splits["test"], *(splits[n] for n in splits if n != "test")
        )
        dumps = pickle_with_inline_classes if self.problem.is_inline else cloudpickle.dumps
        split_statistics = {"chance": chance, "repeated": duplicate_count}
        # A copy, or an attribute that refers to the problem would find its `__dict__` still empty.
        return Data(splits, dumps(dict(vars(problem))), split_statistics, settings)

    def write(self, path: Path) -> None:
        """Prepare the data, verify that it is as planned, and save it at `path`."""
        data = self.prepare()
        if self.problem.signature:
            from sgdlab.training.problem_signature import require_planned_behavior

            if data.compute_checksum() != self.stamp:
                raise StudyError(
                    f"{self.problem.display_name} does not return the data that it did when the "
                    f"study was planned. {REPLAN_ADVICE}"
                )
            require_planned_behavior(self.problem, data)
        data.save(path, self.digest)


def create_synthetic_data(spec: ProblemSpec, row_count: int) -> Data:
    """Return `row_count` random images per split for the `ImageProblem` `spec`, reading no file."""
    problem = spec.build(0)
    vars(problem)["synthetic_row_count"] = row_count
    return Data(_convert_splits(problem.data(create_rng(0))), pickle.dumps(vars(problem)))


def _convert_splits(raw_splits: Any) -> dict[str, Split]:
    if not isinstance(raw_splits, Mapping):
        raise StudyError(
            f"data returns a {type(raw_splits).__name__}; it must return a dict with the splits "
            f"{', '.join(SPLITS)}"
        )
    for name in raw_splits.keys() - set(SPLITS):
        raise StudyError(f"data returns the split {name!r}; {format_choices(name, SPLITS)}")
    for name in ("train", "test"):
        if name not in raw_splits:
            names = ", ".join(raw_splits) or "none"
            raise StudyError(f"data lacks the split {name}; it has: {names}")
    splits = {name: _convert_split(name, split) for name, split in raw_splits.items()}
    for name, split in splits.items():
        if len(split) != len(splits["train"]):
            raise StudyError(
                f"data gives {name} {len(split)} tensors, and train {len(splits['train'])}"
            )
    return splits


def _convert_split(name: str, raw_split: Any) -> Split:
    if not isinstance(raw_split, tuple | list):
        raw_split = getattr(raw_split, "tensors", [raw_split])
    split = tuple(_convert_tensor(name, tensor) for tensor in raw_split)
    lengths = [len(array) for array in split]
    if len(set(lengths)) > 1:
        raise StudyError(
            f"data gives {name} tensors of unequal length: {', '.join(map(str, lengths))}. "
            "They must share their first dimension"
        )
    if not any(lengths):
        raise StudyError(f"data gives {name} no samples")
    return split


def _convert_tensor(split_name: str, tensor: Any) -> NDArray[Any]:
    if hasattr(tensor, "detach"):
        tensor = tensor.detach().cpu()
        tensor = (tensor.float() if str(tensor.dtype) == "torch.bfloat16" else tensor).numpy()
    try:
        array = np.asarray(tensor)
    except ValueError:  # rows of unequal length
        array = np.empty(0, object)
    if array.dtype.kind not in "biufc" or not array.ndim:
        raise StudyError(
            f"data gives {split_name} a {type(tensor).__name__} that is no tensor of numbers with "
            "a row for each sample. Encode text and categories as integers, and pad rows to one "
            "length"
        )
    return array
