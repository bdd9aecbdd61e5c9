"""The one stored format: safetensors files and a JSON manifest, saved atomically and loaded whole."""

from paceline.checkpoint.loading import load
from paceline.checkpoint.saving import save

__all__ = ["load", "save"]
