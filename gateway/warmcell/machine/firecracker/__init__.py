"""The Firecracker backend."""
