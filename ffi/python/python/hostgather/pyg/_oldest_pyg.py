"""Importing this refuses a PyG that is too old."""

import re

import torch_geometric

if tuple(map(int, re.findall(r"\d+", torch_geometric.__version__)[:2])) < (2, 6):
    raise ImportError(
        f"hostgather.pyg needs torch_geometric 2.6 or later, not {torch_geometric.__version__}; "
        "run pip install --upgrade torch_geometric"
    )
