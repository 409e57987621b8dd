"""The suite for one real GPU, which all replicas share. It needs torch 2.11 or later and torchft, and no TorchTitan.

With no GPU it runs on the CPU, without the cases of NCCL. docs/gpus.md says how to take it to another machine.
"""
