"""examples/train_relations.py learns a graph whose relations join groups of entities."""

import re
import runpy
from pathlib import Path

import numpy as np

EXAMPLE = Path(__file__).parents[3] / "examples/train_relations.py"


def test_it_learns_to_rank_true_tails_first(tmp_path, capsys):
    # Relation r joins an entity of group g to every entity of the group g + r.
    links = [(h, r, t) for h in range(100) for r in (0, 10) for t in range((h + r) % 20, 100, 20)]
    lines = np.random.default_rng(0).permutation([f"e{h}\tr{r}\te{t}" for h, r, t in links])
    (tmp_path / "train.txt").write_text("\n".join(lines[100:]))
    (tmp_path / "valid.txt").write_text("\r\n".join(lines[:100]))
    runpy.run_path(str(EXAMPLE))["main"](tmp_path, 6, 32, 100, "cpu")
    scores = [float(score) for score in re.findall(r"MRR ([\d.]+)", capsys.readouterr().out)]
    assert scores[0] < 0.3 and scores[-1] > 0.8
