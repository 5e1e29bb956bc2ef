"""Reports an exception from a user's code as one message that names the failing line."""

import linecache
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType

from sgdlab.core.problem_spec import ProblemSpec
from sgdlab.utils.code_digests import USER_CODE_DIRECTORIES
from sgdlab.utils.errors import StudyError
from sgdlab.utils.local_modules import is_local_module


@contextmanager
def report_user_errors(subject: str, problem: ProblemSpec | type | None = None) -> Iterator[None]:
    """Replace any exception by a StudyError about `subject`, with the user's innermost line.

    The user's code is that of the study's directories, and of a script or notebook. If `problem`
    is a class or an inline spec, it includes every module that is not installed.
    """
    try:
        yield
    except Exception as error:  # the user's code may raise anything
        include_local = problem.is_inline if isinstance(problem, ProblemSpec) else bool(problem)
        locations = [
            _format_location(frame, line_number)
            for frame, line_number in traceback.walk_tb(error.__traceback__)
            if _is_user_frame(frame, include_local)
        ]
        location = f" fails at {locations[-1]}" if locations else ""
        error_type = "" if isinstance(error, StudyError) else f"{type(error).__name__}: "
        raise StudyError(f"{subject}{location}: {error_type}{error}") from None


def _is_user_frame(frame: FrameType, include_local_modules: bool) -> bool:
    module = frame.f_globals.get("__name__")
    if module == "__main__" or (include_local_modules and module and is_local_module(module)):
        return True
    file = Path(frame.f_code.co_filename).resolve()
    return any(file.is_relative_to(directory.resolve()) for directory in USER_CODE_DIRECTORIES)


def _format_location(frame: FrameType, line_number: int) -> str:
    code = frame.f_code
    if not (file := Path(code.co_filename).resolve()).is_file():
        # A notebook's cell has a generated file name, so its text identifies the line.
        source = linecache.getline(code.co_filename, line_number).strip()
        return f"line {line_number}{source and f' (`{source}`)'}, in {code.co_name}"
    if file.is_relative_to(Path.cwd()):
        file = file.relative_to(Path.cwd())
    return f"{file}:{line_number}, in {code.co_name}"
