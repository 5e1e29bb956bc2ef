"""Random number generators, seeded by labels that name their purpose.

A generator depends only on its seed and labels, not on the optimizer, the worker or earlier runs.
So all optimizers get the same random numbers, and a resumed run has no random state to restore.
"""

import hashlib
import random
import sys

import numpy as np


def create_rng(seed: int, *labels: str | int) -> np.random.Generator:
    """Return a new generator whose seed is a hash of `seed` and `labels`."""
    digest = hashlib.sha256(repr((seed, *labels)).encode()).digest()
    return np.random.default_rng(int.from_bytes(digest))


def seed_globals(seed: int) -> None:
    """Seed the global generators of Python, NumPy and PyTorch, which user code may use."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    if torch := sys.modules.get("torch"):
        # torch.manual_seed is too slow to call at every step.
        torch.default_generator.manual_seed(seed)
        if torch.cuda.is_initialized():
            torch.cuda.manual_seed(seed)
