"""The alignment of every device address that is allocated, and of every operand given to a plan."""

ALIGNMENT = 256


def aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT
