"""Launching: targets, plans, kernel arguments, and every private call into Triton and PyTorch."""
