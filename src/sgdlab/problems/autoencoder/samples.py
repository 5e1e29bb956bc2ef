"""The JSON encoding of test images and their reconstructions in a run's record."""

import base64
from typing import Any

import numpy as np
from numpy.typing import NDArray

SAMPLE_COUNT = 8


def encode_samples(originals: NDArray[np.uint8], outputs: NDArray[np.float32]) -> dict[str, Any]:
    """Return the images `originals` and the network's `outputs` (0 to 1) as base64 bytes."""
    reconstructions = np.rint(255 * outputs).astype(np.uint8)
    return {
        "shape": list(originals.shape),
        "originals": base64.b64encode(originals.tobytes()).decode(),
        "reconstructions": base64.b64encode(reconstructions.tobytes()).decode(),
    }


def decode_samples(samples: dict[str, Any], key: str) -> NDArray[np.uint8]:
    """Return the images under `key`, "originals" or "reconstructions", in encoded `samples`."""
    return np.frombuffer(base64.b64decode(samples[key]), np.uint8).reshape(samples["shape"])
