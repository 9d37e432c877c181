"""What runs inside a warmcell VM.

The host imports `wire` and `seccomp`, which need only the standard library, and copies the whole
package into each image's initrd.
"""
