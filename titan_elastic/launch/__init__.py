"""Processes: the worker that torchrun starts, the local launcher, and the demo."""
