"""Jailed VMM processes, and the Link to the guest inside each."""
