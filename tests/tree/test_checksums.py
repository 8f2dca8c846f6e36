"""A cached checksum notices every write, and copies only blocks of a strided tensor."""

import pytest
import torch

from ckptfast.tree import checksums

VIEWS = {
    "transposed": lambda base: base.T,
    "gaps": lambda base: base[::2, 1::3],
    "expanded": lambda base: base[:1].expand(9, -1),
    "scalar": lambda base: base[1, 1],
}


@pytest.mark.parametrize("kind", VIEWS)
def test_a_write_to_a_strided_tensor_changes_its_cached_checksum(kind, monkeypatch):
    def contiguous(tensor, original=torch.Tensor.contiguous):
        assert tensor.numel() <= 4
        return original(tensor)

    monkeypatch.setattr(checksums, "_COPIED_BLOCK", 4)
    monkeypatch.setattr(torch.Tensor, "contiguous", contiguous)
    view = VIEWS[kind](torch.arange(80.0).view(8, 10))
    before = checksums.cached_checksums([view])[0]
    view.data[(-1,) * view.dim()] += 1
    assert before != checksums.cached_checksums([view])[0] == checksums.checksum(view)
