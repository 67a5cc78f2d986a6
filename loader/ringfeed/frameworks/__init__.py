"""Lightning, Accelerate and the Hugging Face Trainer. None of them is imported here."""

from .trainer import TrainerMixin

__all__ = ["TrainerMixin"]
