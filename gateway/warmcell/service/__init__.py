"""The one interface to kernels, on this host or on a gateway."""
