"""Shares a notebook's project with its kernel."""
