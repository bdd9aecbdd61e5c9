"""A module that has imported a drawing function by name."""

from random import random as coin

__all__ = ["coin"]
