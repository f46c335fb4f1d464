"""Runs a script that was written for GPUs on the CPU."""
