"""Packed documents stay apart in hybrids too, or the batch is refused. The sweep tries every model in one way."""

import copy
import functools
import warnings

import pytest
import torch

import tilewright as tw
from tests.hf import sweep
from tests.hf.test_models import packed
from tests.hf.tiny import assert_same, build, results, run, transformers
from tests.support import DEVICE
from tilewright.hf import by_token

pytestmark = pytest.mark.oldest
LENGTHS = [(70, 1, 3, 66), (140,)]  # the documents of each row


def hybrid(family):
    stock = sweep.build(family).to(DEVICE).train()
    return tw.hf.enable(copy.deepcopy(stock)), stock


def batch(told_by="positions"):
    tokens = torch.randint(3, 90, (2, 140), generator=torch.Generator().manual_seed(0)).to(DEVICE)
    positions = torch.stack([torch.cat([torch.arange(n) for n in row]) for row in LENGTHS]).to(DEVICE)
    offsets = torch.tensor([0, *LENGTHS[0], *LENGTHS[1]], device=DEVICE).cumsum(0).int()
    more = {"offsets": {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets}, "mask": {"attention_mask": tokens > 0}}
    return {"input_ids": tokens, "position_ids": positions} | more.get(told_by, {})


def alone(model):
    documents = batch()["input_ids"].flatten().split([*LENGTHS[0], *LENGTHS[1]])
    return torch.cat([model(input_ids=x[None], use_cache=False).logits[0] for x in documents])


@pytest.mark.parametrize("told_by", ["positions", "offsets", "mask"])
@pytest.mark.parametrize("family", ["qwen3_5_text", "lfm2_moe", "zaya"])
def test_a_hybrids_documents_equal_each_on_its_own(family, told_by):
    ours, stock = hybrid(family)
    assert_same(results(ours, ours(**batch(told_by)).logits.flatten(0, 1)), results(stock, alone(stock)))


@pytest.mark.parametrize("way", ["reentrant", "not reentrant", "around the mixer", "a hook inside"])
def test_the_documents_reach_a_mixer_that_is_run_again(way):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    (ours, stock), calls = hybrid("lfm2_moe"), []
    layer = ours.model.layers[0]
    if way == "around the mixer":
        layer.conv = checkpoint_wrapper(layer.conv)
    elif way == "a hook inside":
        layer.conv.in_proj.register_forward_hook(lambda *_: calls.append(1))
    else:
        ours.gradient_checkpointing_enable({"use_reentrant": way == "reentrant"})
    found = results(ours, ours(**batch()).logits.flatten(0, 1))
    found = {name.replace("_checkpoint_wrapped_module.", ""): x for name, x in found.items()}
    assert_same(found, results(stock, alone(stock)))
    assert len(calls) == (way == "a hook inside")


@pytest.mark.parametrize("saved", ["conv", "layers.0"])
def test_the_documents_reach_a_mixer_of_which_peft_trains_a_copy(saved):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], modules_to_save=[saved])
    stock = peft.get_peft_model(hybrid("lfm2_moe")[1], config).train()
    ours = tw.hf.enable(copy.deepcopy(stock))
    assert_same(results(ours, ours(**batch()).logits.flatten(0, 1)), results(stock, alone(stock)))


def test_a_users_own_convolution_is_kept_apart_too():
    class Smoothed(torch.nn.Module):
        def __init__(self, mlp):
            super().__init__()
            self.mlp, self.convolution = mlp, torch.nn.Conv1d(64, 64, 3, padding=2, device=DEVICE)

        def forward(self, x):
            return self.mlp(self.convolution(x.mT)[..., :-2].mT)

    stock = build("llama")
    stock.model.layers[0].mlp = Smoothed(stock.model.layers[0].mlp)
    ours = tw.hf.enable(copy.deepcopy(stock))
    with torch.backends.cudnn.flags(enabled=False):
        assert_same(results(ours, ours(**batch()).logits.flatten(0, 1)), results(stock, alone(stock)))


def test_a_hybrid_refuses_what_it_cannot_keep_apart():
    ours = hybrid("lfm2_moe")[0]
    with pytest.raises(ValueError, match="cannot keep packed documents apart, because it was given a cache"):
        ours(**batch(), past_key_values=transformers.DynamicCache(config=ours.config))


@pytest.mark.parametrize("how", ["removed", "replaced"])
def test_a_hybrid_refuses_packed_rows_once_its_mixer_has_lost_our_forward(how):
    ours = tw.hf.enable(hybrid("qwen3_5_text")[0], layers=how == "replaced")
    ours(**batch())
    del (mixer := ours.model.layers[0].linear_attn).forward
    if how == "replaced":  # This takes no notice of the documents.
        mixer.forward = lambda *args, **kwargs: type(mixer).forward(mixer, *args, **kwargs)
    with pytest.raises(ValueError, match=r"the forward of its \w+ was replaced"):
        ours(**batch())
    assert ("recurrence or convolution", 1, "PyTorch", "its forward was replaced") in tw.hf.explain(ours)
    assert by_token.why_not_by_token(ours.model)  # Without its padding, a batch would be a packed one.


@pytest.mark.slow
def test_a_compiled_hybrid_refuses_a_packed_batch_and_takes_any_other():
    torch.compiler.reset()
    ours, stock = (model.cpu() for model in hybrid("lfm2_moe"))
    compiled, given = torch.compile(ours.model, fullgraph=True, backend="aot_eager"), batch()
    given = {name: x.cpu() for name, x in given.items()} | {"use_cache": False}
    plain = given | {"position_ids": torch.arange(140).repeat(2, 1)}
    torch.testing.assert_close(compiled(**plain)[0], stock.model(**plain)[0], rtol=1e-3, atol=1e-3)
    with pytest.raises(RuntimeError, match=r"keeps packed documents apart only outside torch\.compile"):
        compiled(**given)


@pytest.mark.parametrize("told_by", ["positions", "positions-with-mask"])
@pytest.mark.parametrize("rows", [1, 2])
def test_an_encoder_is_cut_only_where_transformers_cuts_it(told_by, rows):
    eager = build("bert")
    inputs = {name: x[:rows] for name, x in packed(told_by).items() if name != "use_cache"}
    assert_same(run(tw.hf.enable(copy.deepcopy(eager)), inputs), run(eager, inputs))


@pytest.mark.slow
@pytest.mark.parametrize(("told_by", "count"), [("positions-with-mask", 1), ("positions", 0)])
def test_a_compiled_model_warns_of_the_same_cuts(told_by, count):
    torch.compiler.reset()
    model = torch.compile(tw.hf.enable(build("llama", num_hidden_layers=1)), fullgraph=True, backend="aot_eager")
    call = functools.partial(model, **packed(told_by, use_cache=False))
    with warnings.catch_warnings(record=True, action="always") as caught:
        call()
    assert sum("packing=False" in str(x.message) for x in caught) == count
