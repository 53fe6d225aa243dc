"""Kernel builds, their tensor wrappers and their plain references."""
