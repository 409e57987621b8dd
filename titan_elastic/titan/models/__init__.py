"""Builds TorchTitan's models with their optimizers and tokenizers, and maps them to Hugging Face's."""

from titan_elastic.titan.models import kernels

# Whatever builds a model needs this, also on the meta device: a trainer, an export, and the doctor.
kernels.install()
