"""Digests of values and files."""

import hashlib
import json
from pathlib import Path
from typing import Any

DIGEST_LENGTH = 24


def compute_digest(value: Any) -> str:
    """Return a hexadecimal digest of the JSON-serializable `value`, independent of key order."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:DIGEST_LENGTH]


def compute_file_digest(path: Path) -> str:
    """Return a hexadecimal digest of the bytes at `path`."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:DIGEST_LENGTH]
