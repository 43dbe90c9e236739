"""SciPy's filters and convolutions, computed by convserve."""

from convserve.client.scipy import ndimage, signal

__all__ = ["ndimage", "signal"]
