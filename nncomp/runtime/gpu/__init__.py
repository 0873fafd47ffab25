"""Runs on NVIDIA GPUs, with the driver and nothing else."""
