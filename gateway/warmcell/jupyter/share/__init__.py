"""Shares the folder beside a notebook with its kernel."""
