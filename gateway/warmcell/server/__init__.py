"""The gateway: Jupyter's kernel API and our own routes, on plain Tornado."""
