"""Sizes in bytes."""

KIB, MIB = 1 << 10, 1 << 20
