"""Every random choice of a study is a function of its seed and of what the choice is for."""

import hashlib


def derive(seed: int, *purpose: str | int) -> int:
    """Return a 32-bit seed for this purpose, which is independent of those for other purposes."""
    return int.from_bytes(hashlib.blake2b(repr((seed, *purpose)).encode(), digest_size=4).digest(), "big")
