"""The configuration of a training run: a problem, and how it is trained."""

from typing import Self

from sgdlab.core.problem import Problem
from sgdlab.core.problem_spec import ProblemSpec
from sgdlab.core.trainer_config import TrainerConfig
from sgdlab.utils.code_digests import exclude_from_cache_key


class RunConfig(TrainerConfig):
    """What all runs of one optimizer on one variant have in common."""

    problem: ProblemSpec
    kernel_code: str = ""  # the digest of the problem's kernels, if the run uses them

    @exclude_from_cache_key
    def select_backend(self, problem: Problem) -> Self:
        """Return a copy whose `compiled` and `prefers_gpu` select `problem`'s fastest backend."""
        compiled = self.kernels and problem.compiles(self)
        prefers_gpu = self.device != "cpu" and (problem.faster_on_gpu or not compiled)
        return self.model_copy(update={"compiled": compiled, "prefers_gpu": prefers_gpu})

    @exclude_from_cache_key
    def use_local_device(self) -> Self:
        """Return a copy for the planner's checks, in which `device: cuda` becomes `auto`.

        A GPU reveals tensors on the wrong device, but only a cluster's workers may have one.
        """
        return self.model_copy(update={"device": "cpu" if self.device == "cpu" else "auto"})
