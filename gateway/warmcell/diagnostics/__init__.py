"""Checks that a user can run: `doctor` looks at the host, and `verify` tries the guards."""
