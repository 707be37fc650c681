"""Refuses a torch that is too old, before anything fails for a reason that is harder to see."""

import torch

if torch.__version__ < "2.4":
    raise ImportError(f"hostgather.torch needs torch 2.4 or later, not {torch.__version__}")
