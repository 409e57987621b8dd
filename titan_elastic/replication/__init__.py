"""Replicas in step: quorums, gradient reduction and healing. Knows torch and torchft, not TorchTitan."""
