import io
import pickle

import pytest
import torch

import tilewright as tw
from tests.support import DEVICE, randn

KEEP = torch.tensor([[[1, 0, 1], [0, 0, 0]], [[0, 1, 0], [1, 1, 0]]])


def test_values_are_ordered_by_head_then_row_then_column():
    layout = tw.BlockLayout(KEEP, 16)
    dense = torch.arange(12.0, device=DEVICE).view(1, 2, 2, 3).repeat_interleave(16, 2).repeat_interleave(16, 3)
    assert layout.pack(dense)[0, :, 0, 0].tolist() == [0, 2, 7, 9, 10]
    assert (layout.nnz, layout.density, layout.block) == (5, 5 / 12, 16)


def test_unpack_undoes_pack_and_both_have_gradients():
    layout, dense = tw.BlockLayout(KEEP, 16), randn(2, 2, 32, 48, grad=True)
    kept = KEEP.repeat_interleave(16, 1).repeat_interleave(16, 2).to(dense).expand_as(dense)
    again = layout.unpack(layout.pack(dense))
    assert torch.equal(again, dense * kept)
    assert torch.equal(torch.autograd.grad(again.sum(), dense)[0], kept)


def test_a_layout_does_not_follow_changes_to_its_source():
    keep = KEEP.bool()
    layout = tw.BlockLayout(keep, 32).to(DEVICE)
    keep.fill_(False)
    assert layout.keep.sum() == 5 and layout.keep.device == DEVICE


def test_the_drawing():
    assert str(tw.BlockLayout(KEEP, 16)).splitlines()[1:] == ["head 0", "█·█", "···", "head 1", "·█·", "██·"]
    assert str(tw.BlockLayout(torch.eye(128), 16)).splitlines()[1] == "▒" + "·" * 63


def test_the_picture():
    pytest.importorskip("matplotlib").use("agg")
    figure = tw.BlockLayout(KEEP, 16).plot()
    assert [axes.images[0].get_array().astype(int).tolist() for axes in figure.axes] == KEEP.tolist()


def test_pickles_and_checkpoints_open():
    layout, file = tw.BlockLayout(KEEP, 64), io.BytesIO()
    torch.save(layout, file)
    file.seek(0)
    for opened in (pickle.loads(pickle.dumps(layout)), torch.load(file)):
        assert (opened.keep.int().tolist(), opened.block, opened.nnz) == (KEEP.tolist(), 64, 5)


@pytest.mark.parametrize(
    ("keep", "block", "message"),
    [(KEEP, 48, "got 48"), (KEEP[0, 0], 16, r"got \[3\]"), (KEEP * 2, 16, "only 0 and 1, got 2")],
)
def test_bad_layouts_are_refused(keep, block, message):
    with pytest.raises(ValueError, match=message):
        tw.BlockLayout(keep, block)


@pytest.mark.gpu
def test_a_layout_made_on_the_gpu_serves_attention_without_a_host_read(kernels):
    q, keep = randn(1, 2, 256, 64), torch.eye(4, dtype=torch.bool, device=DEVICE)
    torch.cuda.set_sync_debug_mode("error")
    try:
        out = tw.attention(q, q, q, layout=tw.BlockLayout(keep, 64))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(out, tw.attention(*[q.view(1, 8, 64, 64)] * 3).view(q.shape))
