import pytest
import torch

import tilewright as tw
from tilewright.verify.accuracy import Maker, differentiated
from tilewright.verify.cases import CASES

Q, K, PACKED = torch.ones(2, 4, 5, 8), torch.ones(2, 2, 6, 8), torch.ones(7, 2, 8)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"q": Q[0]}, ValueError, r"q must have shape \[B, H, S, D\], got \[4, 5, 8\]"),
        ({"q": Q[:, :3]}, ValueError, "2 heads of k must divide the 3 heads of q"),
        ({"q": Q[..., :4]}, ValueError, r"k must have shape .* = \[2, \*, \*, 4\], got \[2, 2, 6, 8\]"),
        ({"v": K[:, :, :3]}, ValueError, "differ only in their head size"),
        ({"v": torch.ones(2, 2, 6, 513)}, ValueError, "head size of v must be from 1 to 512"),
        ({"v": K.half()}, TypeError, r"torch.float16; give them one type, or pass Precision\(tile"),
        ({"window": (-1, 0)}, ValueError, "negative"),
        ({"window": 5}, TypeError, "pair"),
        ({"window": (1.5, 0)}, TypeError, "entries must be an integer"),
        ({"softcap": 0.0}, ValueError, "softcap must be positive"),
        ({"dropout": 1.0}, ValueError, "dropout"),
        ({"scale": float("nan")}, ValueError, "scale must be finite"),
        ({"scale": torch.ones(())}, TypeError, "scale must be a number"),
        ({"mask": torch.ones(2, 6, dtype=torch.bool)}, ValueError, r"mask must be 4-D .* \[2, 4, 5, 6\], got \[2, 6\]"),
        ({"mask": torch.ones(1, 1, 5, 6)}, TypeError, "mask must be torch.bool or torch.uint8"),
        ({"bias": torch.ones(1, 2, 5, 6)}, ValueError, "bias must be 4-D and broadcast"),
        ({"sinks": torch.ones(2)}, ValueError, r"sinks must have shape \[H\] = \[4\]"),
        ({"alibi_slopes": torch.ones(3, 4)}, ValueError, "alibi_slopes must be"),
        ({"alibi_slopes": torch.ones(4, requires_grad=True)}, ValueError, "gets no gradient"),
        ({"key_range": (torch.zeros(6).int(),) * 2}, ValueError, r"start must be 2-D and broadcast to \[B, Sq\]"),
        ({"key_range": (0, 3)}, TypeError, "start must be a tensor"),
        ({"q_offset": torch.zeros(3).int()}, ValueError, r"q_offset must have shape \[B\]"),
        ({"q_offset": 2**40}, ValueError, "q_offset must be between"),
        ({"precision": torch.float16}, TypeError, "must be a tilewright.Precision"),
        ({"precision": tw.Precision(accumulator=torch.float16)}, ValueError, "cannot sum torch.float32 tiles"),
        ({"precision": tw.Precision(saved_output=torch.float16)}, ValueError, "must be wider"),
        ({"q": Q[:, :, :1].expand(2, 4, 2**28 + 1, 8)}, ValueError, r"at most 2\^28"),
    ],
)
def test_bad_arguments_are_named(arguments, error, message):
    with pytest.raises(error, match=message):
        tw.attention(**{"q": Q, "k": K, "v": K} | arguments)


def test_packed_offsets_are_checked():
    with pytest.raises(ValueError, match="cu_seqlens_q ends at 9, past the 7 rows"):
        tw.attention_varlen(PACKED, PACKED, PACKED, torch.tensor([0, 9]))
    with pytest.raises(ValueError, match=r"cu_seqlens_k must have shape \[B \+ 1\] = \[2\]"):
        tw.attention_varlen(PACKED, PACKED, PACKED, torch.tensor([0, 7]), torch.tensor([0, 3, 7]))


def test_bfloat16_sums_are_refused_with_the_reason():
    with pytest.raises(ValueError, match="matrix units do not sum in it"):
        tw.Precision(accumulator=torch.bfloat16)


def test_explicit_precision_wins_over_autocast():
    with torch.autocast("cpu", torch.bfloat16):
        assert tw.attention(Q, K, K.bfloat16()).dtype == torch.bfloat16
        assert tw.attention(Q, K, K, precision=tw.Precision(out=torch.float32)).dtype == torch.float32
        assert tw.attention(Q.double(), K.double(), K.double(), return_lse=True)[1].dtype == torch.float64
        q = torch.randn(Q.shape)
        unrounded = tw.attention(q, q, q, precision=tw.Precision(tile=torch.float32, out=torch.float32))
    assert torch.equal(unrounded, tw.attention(q, q, q))


def test_the_reference_gives_the_same_in_small_chunks(monkeypatch):

    monkeypatch.setattr("tilewright.ops.attention.reference.CHUNK_SCORES", 9000)
    for name in ("attention/every-option", "varlen/every-option"):
        case = CASES[name]
        inputs = case.inputs(Maker(torch.float64, "cpu"))
        torch.testing.assert_close(
            differentiated(case.ours, inputs, torch.float64), differentiated(case.plain, inputs, torch.float64)
        )
