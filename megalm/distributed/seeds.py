"""Seeds are derived from names, such as the step and the layer, so no generator state is carried or checkpointed."""

import hashlib


def derive_seed(*names: int | str) -> int:
    return int.from_bytes(hashlib.blake2b(repr(names).encode(), digest_size=8).digest(), "little") >> 1
