"""Many kernels on one host: recorded on disk, within limits, and with spares at the ready."""
