"""Amounts of memory, as people write them."""

import re

from tensmith.errors import InputError, quoted


def byte_count(size: int | str, option: str) -> int:
    """From a number of bytes, or text such as "30MB" or "1.5 GiB". MB is a million bytes, and MiB is 2**20."""
    count = 0
    if match := re.fullmatch(r"\s*([0-9]{1,18}(?:\.[0-9]*)?)\s*(?:([kmgt])(i?))?b?\s*", str(size).lower()):
        power = " kmgt".index(match[2] or " ")
        count = round(float(match[1]) * (1024 if match[3] else 1000) ** power)
    if count < 1:
        raise InputError(f'{option} must be a number of bytes or a size such as "30MB", not {quoted(str(size))}')
    return count
