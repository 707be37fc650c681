"""knn_graph, checked against scikit-learn."""

import numpy as np
import pytest
import torch
from sklearn.neighbors import NearestNeighbors

import hostgather as hg


def points(rows, width, dtype=np.float64):
    return np.random.default_rng(rows).normal(size=(rows, width)).astype(dtype)


def nearest(x, k, loop=False, metric="euclidean"):
    search = NearestNeighbors(n_neighbors=k, metric=metric).fit(x)
    return search.kneighbors(x if loop else None, return_distance=False)


@pytest.mark.parametrize(("rows", "width", "k"), [(20_000, 3, 8), (700, 64, 40), (300, 2, 1)])
@pytest.mark.parametrize("loop", [False, True])
def test_it_finds_what_scikit_learn_finds(rows, width, k, loop):
    x = points(rows, width)
    sources, targets = hg.knn_graph(x, k, loop=loop)
    assert np.array_equal(sources.reshape(rows, k), nearest(x, k, loop))
    assert np.array_equal(targets, np.arange(rows).repeat(k))


def test_float32_differs_only_by_rounding():
    x = points(3000, 16, np.float32)
    wide = x.astype(np.float64)
    found, expected = hg.knn_graph(x, 10)[0].reshape(-1, 10), nearest(wide, 10)
    distances = [np.linalg.norm(wide[each] - wide[:, None], axis=2) for each in (found, expected)]
    np.testing.assert_allclose(*distances, rtol=1e-6)


def test_cosine_batch_and_flow():
    x, batch = points(600, 9), np.arange(600) % 3
    centres, neighbours = hg.knn_graph(x, 5, batch, False, "target_to_source", True)
    assert np.array_equal(centres, np.arange(600).repeat(5))
    for group in range(3):
        expected = 3 * nearest(x[group::3], 5, metric="cosine") + group
        assert np.array_equal(neighbours.reshape(600, 5)[group::3], expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.int32])
def test_it_takes_any_real_tensor(dtype):
    x = torch.tensor([[0, 1, 5], [0, 0, 0]], dtype=dtype, requires_grad=dtype.is_floating_point).T
    expected = torch.tensor([[1, 0, 1], [0, 1, 2]])
    assert torch.equal(hg.knn_graph(x, 1, num_workers=4), expected)
    assert torch.equal(hg.knn_graph(hg.UnifiedTensor(x.detach().contiguous()), 1), expected)


def test_bad_arguments_are_named():
    assert hg.knn_graph(np.zeros((0, 3)), 4).shape == (2, 0)
    with pytest.raises(ValueError, match="row 1 of x holds NaN"):
        hg.knn_graph([0.0, np.nan], 1)
    with pytest.raises(ValueError, match="k must"):
        hg.knn_graph([0.0], -1)
    with pytest.raises(ValueError, match="flow must"):
        hg.knn_graph([0.0], 1, flow="up")
    with pytest.raises(TypeError, match="complex"):
        hg.knn_graph(np.zeros(3, np.complex64), 1)
