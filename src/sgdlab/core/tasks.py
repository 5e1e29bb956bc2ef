"""Jobs, which stages execute, and tasks, the units of work that a job submits to an executor."""

from collections.abc import Callable, Sequence
from pkgutil import resolve_name
from typing import Any, ClassVar, NamedTuple, Protocol

from sgdlab.core.checkpoints import Checkpoint
from sgdlab.data.prepared import Data, PreparedData
from sgdlab.utils.code_digests import compute_code_digest, compute_module_digest, find_code_files
from sgdlab.utils.digests import compute_digest
from sgdlab.utils.errors import StudyError
from sgdlab.utils.records import Record

# A task's result may hold a file under this key, in base64. The store keeps it beside the result.
ATTACHMENT_KEY = "attachment"


class DurationEstimate(NamedTuple):
    """Estimated `seconds`. Tasks of one `kind` take the same multiple of their estimates."""

    kind: str
    seconds: float


class MeasuredDuration(NamedTuple):
    """The `estimate` for a task or for its completed part, and the `seconds` that it took."""

    estimate: DurationEstimate
    seconds: float


class ResourceRequirements(NamedTuple):
    """What an executor must provide for a task."""

    gpu: bool = False  # if one is available
    compiled: bool = False  # on a CPU it releases the GIL, so a thread can execute it
    threads: int = 1
    files: tuple[str, ...] = ()  # that it may read
    attachment: bool = False  # its stored result is complete only with its attachment


class Task(Record):
    """A pure function of its fields, its data and its code."""

    # Fields on which the result does not depend, in the form of pydantic's `exclude`.
    fields_excluded_from_key: ClassVar[Any] = None

    def execute(self, data: Data | None, checkpoint: Checkpoint) -> Any:
        """Return a JSON-serializable result for `data`, resuming from `checkpoint` if possible."""
        raise NotImplementedError

    def get_placeholder_result(self) -> Any:
        """Return a result with which a dry run can continue, to count the tasks that follow."""
        return []

    def get_code_modules(self) -> tuple[str, ...]:
        """Return the modules that, with their imports, compute the result."""
        return (type(self).__module__,)

    @property
    def code_digest(self) -> str:
        """The digest of the numerical code, as of this process's first access."""
        return compute_module_digest(*self.get_code_modules())

    def compute_cache_key(self, data_checksum: str | None = None) -> str:
        """Return the result's key in the store, for the data with the checksum `data_checksum`."""
        fields = self.model_dump(mode="json", exclude=self.fields_excluded_from_key)
        return compute_digest([type(self).__name__, self.code_digest, fields, data_checksum])

    def require_unchanged_code(self, code_digest: str) -> None:
        """Raise a StudyError unless the source files still have the digest `code_digest`."""
        current_digest = compute_code_digest(find_code_files(*self.get_code_modules()))
        if not code_digest == self.code_digest == current_digest:
            raise StudyError("the code has changed while the study ran; run it again")

    @property
    def duration_estimate(self) -> DurationEstimate:
        """The estimated duration of `execute`."""
        raise NotImplementedError

    def get_partial_progress(self, elapsed_seconds: list[float]) -> MeasuredDuration | None:
        """Return the completed part and its duration, given a checkpoint's `elapsed_seconds`."""
        return None

    @property
    def successor_seconds(self) -> float:
        """The estimated duration of the longest chain of tasks that wait for this one."""
        return 0

    @property
    def requirements(self) -> ResourceRequirements:
        """The resources that `execute` needs."""
        return ResourceRequirements()


class Executor(Protocol):
    """Provides a job with its data and with the results of its tasks."""

    def open_data(self, name: str, job_digest: str) -> PreparedData:
        """Return the data `name`, which the job with the digest `job_digest` must have prepared."""

    def map(self, tasks: Sequence[Task], data: PreparedData | None = None) -> list[Any]:
        """Return the result of each of `tasks` on `data`, in order."""

    def run_concurrently[Result](self, actions: Sequence[Callable[[], Result]]) -> list[Result]:
        """Call `actions`, each of which may submit tasks, and return their results in order."""


class Job(Record):
    """All parameters of a stage."""

    indirect_imports: ClassVar[tuple[str, ...]] = ()  # modules that no import statement shows

    def to_json(self, *modules: str) -> dict[str, Any]:
        """Return the content of the job's file, for `load_job`.

        It has a digest of the job's code and of `modules`, so that DVC need not watch that code.
        """
        module = type(self).__module__
        code = compute_module_digest(module, *self.indirect_imports, *modules, numerical_only=False)
        kind = f"{module}:{type(self).__name__}"
        return {"kind": kind, "job": self.model_dump(mode="json"), "code": code}


class Computation(Job):
    """Tunes and then trains one optimizer on one experiment."""

    def tune(self, executor: Executor) -> Any:
        """Search hyperparameters with `executor`, and return a JSON-serializable tuning record."""
        return None

    def train(self, executor: Executor, tuning: Any) -> Any:
        """Execute the final runs at what `tuning` selected, and return the run record."""
        raise NotImplementedError

    def tune_and_train(self, executor: Executor) -> tuple[Any, Any]:
        """Return the tuning record and the run record, computed with `executor`."""
        tuning = self.tune(executor)
        return tuning, self.train(executor, tuning)

    def compute(self, executor: Executor) -> Any:
        """Tune and train with `executor`, and return the run record."""
        return self.tune_and_train(executor)[1]


def load_job(stored: dict[str, Any] | None) -> Any:
    """Return the job for which `Job.to_json` returned `stored`, or None for None."""
    return stored and resolve_name(stored["kind"]).model_validate(stored["job"])
