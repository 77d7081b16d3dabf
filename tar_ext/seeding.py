"""Seeds for independent random number generators."""

import zlib


def derive_seed(*parts: object) -> int:
    """Returns a 32-bit seed that depends only on the `repr` of `parts`."""
    return zlib.crc32(repr(parts).encode())
