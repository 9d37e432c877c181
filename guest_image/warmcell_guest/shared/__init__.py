"""Formats and names that the host imports too. They need only the standard library."""
