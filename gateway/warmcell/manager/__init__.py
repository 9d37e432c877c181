"""Many kernels on one host: their records, limits, spares and housekeeping."""
