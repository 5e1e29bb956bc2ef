"""Detects corrupt files of kept weights."""

import sys
import zipfile
from functools import cache
from pathlib import Path

from sgdlab.utils.digests import compute_file_digest


def verify_weights(file: Path, expected_digest: str | None) -> bool:
    """Return whether `file` exists and is intact. A corrupt one is reported, and left in place.

    If `expected_digest` is None, check the CRCs of the ZIP archive that `torch.save` writes.
    """
    if not file.is_file():
        return False
    if expected_digest:
        is_intact = compute_file_digest(file) == expected_digest
    else:
        is_intact = _verify_crcs(file)
    if not is_intact:
        _warn_once(f"Ignoring the corrupt weights {file.absolute()}; `sgdlab run` restores them.")
    return is_intact


def _verify_crcs(file: Path) -> bool:
    try:
        with zipfile.ZipFile(file) as archive:
            return archive.testzip() is None
    except MemoryError:
        raise
    except Exception:  # a corrupt header raises many exception types
        return False


@cache
def _warn_once(message: str) -> None:
    print(message, file=sys.stderr)
