"""The only importer of TorchTitan."""

from titan_elastic.titan import cpu

# TorchTitan's modules bind their device when they are imported, so this comes before any of them.
ON_CPU = cpu.install_if_needed()
