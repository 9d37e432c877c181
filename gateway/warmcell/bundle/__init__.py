"""A kernel at rest: a folder with a manifest, a snapshot and two disks."""
