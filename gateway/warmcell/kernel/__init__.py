"""The Kernel: what a user owns. It outlives the Machines that run it."""
