"""What the engines' FFT algorithms share."""

from functools import lru_cache


@lru_cache(maxsize=1024)
def fast_length(least: int) -> int:
    """The next length whose only factors are 2, 3 and 5."""
    odd_parts = (threes * fives for threes in (1, 3, 9, 27) for fives in (1, 5, 25))
    return min(odd << (-(-least // odd) - 1).bit_length() for odd in odd_parts)
