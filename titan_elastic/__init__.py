"""Elastic, fault-tolerant training for TorchTitan. The public interface is the commands, settings and history."""
