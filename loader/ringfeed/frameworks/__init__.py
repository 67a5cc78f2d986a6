"""Lightning, Accelerate and Hugging Face's Trainer and models. None of them is imported here."""

from .causal_lm import for_causal_lm
from .trainer import TrainerMixin

__all__ = ["TrainerMixin", "for_causal_lm"]
