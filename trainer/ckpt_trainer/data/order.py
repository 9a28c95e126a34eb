"""Which sample comes at which position.

This is a stored format: a checkpoint keeps only its position. So it is a function of our own, and
not a stream of NumPy's or torch's, which may change.
"""

import hashlib

_ROUNDS = 6


def sample_at(position: int, samples: int, seed: int | None) -> int:
    """Return the sample at this position. With a seed, each epoch is a new permutation."""
    epoch, index = divmod(position, samples)
    if seed is None:
        return index
    half_bits = max(4, ((samples - 1).bit_length() + 1) // 2)
    mask = (1 << half_bits) - 1
    # A Feistel network permutes a power of four. Applied until it lands in range, it permutes that.
    while True:
        left, right = index >> half_bits, index & mask
        for turn in range(_ROUNDS):
            key = f"{seed}/{epoch}/{turn}/{right}".encode()
            digest = hashlib.blake2b(key, digest_size=8).digest()
            left, right = right, left ^ (int.from_bytes(digest, "little") & mask)
        index = left << half_bits | right
        if index < samples:
            return index
