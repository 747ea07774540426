"""The hashes that name and check cached libraries."""

import hashlib
from pathlib import Path

LENGTH = 32


def digest_of(*parts: object) -> str:
    """Of strings, numbers and tuples of them."""
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:LENGTH]


def digest_of_bytes(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:LENGTH]


def digest_of_file(path: Path | str) -> str:
    with open(path, "rb") as file:
        return digest_of_bytes(file.read())
