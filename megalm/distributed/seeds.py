"""Every random stream is named by what it is for, so no generator state is ever carried or saved."""

import hashlib


def derive_seed(*names: int | str) -> int:
    return int.from_bytes(hashlib.blake2b(repr(names).encode(), digest_size=8).digest(), "little") >> 1
