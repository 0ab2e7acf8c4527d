"""Content hashes."""

import hashlib
from typing import Any

import numpy as np


def compute_digest(*parts: Any, length: int = 16) -> str:
    """The first `length` hex digits of the SHA-256 of `parts`, which are bytes, text, numbers or arrays."""
    digest = hashlib.sha256()
    for part in parts:
        part = part.encode() if isinstance(part, str) else part
        digest.update(part if isinstance(part, bytes) else np.ascontiguousarray(part))
    return digest.hexdigest()[:length]
