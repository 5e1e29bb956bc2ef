"""One script for each stage of dvc.yaml. Each runs as `python -m stages.<name>` in the study."""

import os
import signal
import sys
import traceback
from collections.abc import Callable
from pathlib import Path

# Queued and --temp experiments must run their own copy of the code, not an installed one.
# Worker processes inherit this path.
sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "src"))

from sgdlab.execution.processes import exit_with_parent, reduce_gc_overhead
from sgdlab.utils.errors import StudyError

# These calls are not in run_stage, since they must take effect during the stage's imports.
if "DVC_STAGE" in os.environ:
    exit_with_parent(os.getppid())
reduce_gc_overhead()
# After the abrupt exits below, the resource tracker frees the workers' semaphores and would warn.
os.environ.setdefault("PYTHONWARNINGS", "ignore:resource_tracker")


def run_stage(main: Callable[..., None]) -> None:
    """Call `main` with the command-line arguments, and print a StudyError without a traceback."""
    try:
        main(*sys.argv[1:])
    except KeyboardInterrupt:
        print("\nsgdlab: interrupted. The next run resumes from here.", file=sys.stderr, flush=True)
        # Unlike sys.exit, the signal does not wait for threads that execute compiled code.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.raise_signal(signal.SIGINT)
    except Exception as error:
        sys.stdout.flush()
        message = f"sgdlab: {error}" if isinstance(error, StudyError) else traceback.format_exc()
        print(message, file=sys.stderr, flush=True)
        os._exit(1)  # does not wait for those threads either
