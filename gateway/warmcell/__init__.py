"""Jupyter kernels in warm microVMs."""

from warmcell.errors import WarmcellError

__all__ = ["WarmcellError"]
