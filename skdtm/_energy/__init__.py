"""The energy distance between measures: its kernels, and their sums over weighted samples."""
