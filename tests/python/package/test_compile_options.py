"""Gathers with a changed type, and pooled ones, inside one compiled graph."""

import sys

import pytest
import torch

import hostgather as hg

X, IDS = torch.arange(24.0).view(6, 4), torch.tensor([4, 0, 4, 5])


@pytest.mark.parametrize(
    "read",
    [
        lambda feats, ids: feats.gather(ids, dtype=torch.bfloat16),
        lambda feats, ids: feats.gather(ids + 1, dtype="float16", bounds="zero"),
        lambda feats, ids: feats.gather_pooled(ids.view(2, 2), mode="max", padding_idx=5),
        lambda feats, ids: feats.gather_pooled(
            ids, ids[1:3], weights=ids / 2, include_last_offset=True, dtype=torch.float16
        ),
    ],
)
def test_it_gives_what_the_plain_call_gives(read):
    feats, compiled = hg.UnifiedTensor(X), torch.compile(read, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(feats, IDS), read(feats, IDS), rtol=0, atol=0)


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_graph_reads_its_own_table_or_none(monkeypatch, strict):
    feats = hg.UnifiedTensor(X)

    class Reader(torch.nn.Module):
        def forward(self, ids):
            return feats[ids]

    exported = torch.export.export(Reader(), (IDS,), strict=strict).module()
    assert torch.equal(exported(IDS), X[IDS])
    # Another process has other tables, under the same small numbers.
    other = hg.UnifiedTensor(-X)._source
    monkeypatch.setattr("hostgather._compile.by_number", {feats._source.number: other})
    with pytest.raises(RuntimeError, match="another process"):
        exported(IDS)


def test_tracing_never_walks_the_imported_modules(monkeypatch):
    """That fails whenever something is imported during the walk."""
    from torch._dynamo.variables.builder import VariableBuilder

    wrap, wrapped = VariableBuilder._wrap, []
    monkeypatch.setattr(VariableBuilder, "_wrap", lambda *a: wrapped.append(a[1]) or wrap(*a))
    feats = hg.UnifiedTensor(X)
    monkeypatch.setattr("hostgather._tracing._torch", None)

    @torch.compile(fullgraph=True, backend="eager")
    def read(ids):
        return feats[ids] + feats.gather(ids) + feats.shape[1]

    for _ in range(2):
        assert torch.equal(read(IDS), 2 * X[IDS] + 4)
    assert wrapped and not any(value is sys.modules for value in wrapped)
