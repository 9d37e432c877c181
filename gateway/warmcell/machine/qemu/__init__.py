"""The QEMU backend, with KVM or with emulation."""
