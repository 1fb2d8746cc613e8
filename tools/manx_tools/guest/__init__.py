"""Builds the modules for Debian's kernels and boots those in QEMU."""
