"""`from_pretrained` puts kernels from the Hub into a model, and does so again whenever its training mode changes."""

import copy
import gc
import io
import types
import weakref

import pytest
import torch

import tilewright as tw
from tests.cli.test_commands import run
from tests.hf import sweep, test_packing, test_padding, tiny
from tests.hf.tiny import assert_same, results, transformers
from tests.support import DEVICE
from tests.support.calls import Recorder
from tilewright.hf.functions import undecorated

kernels = pytest.importorskip("kernels")
pytestmark = pytest.mark.skipif(
    not hasattr(transformers.PreTrainedModel, "kernels_mode"), reason="this release uses them only on request"
)
CALLS = []


class FromTheHub(torch.nn.Module):
    def forward(self, *args, **kwargs):
        """Notes the call, and runs the module's own code."""
        CALLS.append(self.kernel_layer_name)
        is_function = type(self).__module__.startswith("kernels.")
        return undecorated(self)(*args, **kwargs) if is_function else type(self).forward(self, *args, **kwargs)


class FromTheUser(torch.nn.Module):
    def forward(self, x):
        CALLS.append("own")
        return type(self).forward(self, x)


def repository(layer, monkeypatch):
    """One whose kernel has been downloaded already."""
    found = kernels.LayerRepository("nobody/nothing", layer_name=layer.__name__, version=1)
    monkeypatch.setitem(kernels.use_kernel_forward_from_hub.__globals__["_CACHED_LAYER"], found, layer)
    return found


@pytest.fixture
def hub(monkeypatch):
    """Gives this device a kernel wherever Transformers has one for any, and yields the names of those that run."""
    theirs, here = transformers.integrations.hub_kernels, {DEVICE.type: repository(FromTheHub, monkeypatch)}
    monkeypatch.setattr(theirs, "_KERNEL_MAPPING_CACHE", dict.fromkeys(theirs.get_kernel_mapping_transformers(), here))
    CALLS.clear()
    with kernels.use_kernel_mapping({}, inherit_mapping=False), tw.backend("reference"):
        yield CALLS


def loaded(model, folder, **options):
    model.save_pretrained(folder)
    return type(model).from_pretrained(folder, use_kernels=True, **options).to(DEVICE)


def step(model):
    """The operations of a training step with padding, and what `explain` then says."""
    with Recorder() as recorder:
        model.train()(**test_padding.batch(("ppaaaaaaaaaa", "pppaaaa.....")), use_cache=False).loss.backward()
    shapes = [(operation, [x.shape for x in args if torch.is_tensor(x)]) for operation, args in recorder.calls]
    return shapes, tw.hf.explain(model)


@pytest.mark.parametrize("family", ["qwen3", "mixtral", "phi", "qwen3_5_text", "bamba"])
def test_a_loaded_model_runs_as_much_on_tilewright_as_a_built_one(family, hub, tmp_path):
    built = sweep.build(family).to(DEVICE)
    ours = loaded(built, tmp_path)
    step(ours)
    assert hub
    expected = step(tw.hf.enable(built, logits=False))
    tw.hf.enable(ours.eval(), logits=False)
    for _ in range(2):
        assert step(ours) == expected
        ours.eval()
    ours.use_kernels = False
    assert step(ours) == expected


@pytest.mark.parametrize("enable", [lambda x: tw.hf.enable(x, layers=False), lambda x: tw.hf.enable(x.model)])
def test_packed_documents_stay_apart_after_the_mode_has_changed(enable, hub, tmp_path):
    stock = sweep.build("qwen3_5_text").to(DEVICE).train()
    enable(ours := loaded(stock, tmp_path))
    ours.model.layers[0].linear_attn.register_forward_hook(lambda *_: None)  # In a block it would not be called.
    found = results(ours, ours.train()(**test_packing.batch()).logits.flatten(0, 1))
    assert_same(found, results(stock, test_packing.alone(stock)))


@pytest.mark.parametrize("before", [True, False])
def test_behind_the_hooks_of_a_device_map(before, hub, tmp_path):
    from accelerate import dispatch_model

    built = tiny.build("qwen3")
    expected = None
    for model in (built, loaded(built, tmp_path)):
        dispatch_model(tw.hf.enable(model) if before else model, {"": DEVICE}, force_hooks=True)
        found = step(model if before else tw.hf.enable(model))
        assert found == (expected := expected or found) and "RMSNorm" not in hub


def test_what_tilewright_has_no_kernel_for_keeps_the_hubs(hub, tmp_path):
    ours = tw.hf.enable(loaded(sweep.build("jamba"), tmp_path))
    step(ours)
    assert set(hub) & {"selective_scan_fn", "mamba_inner_fn"} and "RMSNorm" not in hub


def test_disable_gives_the_hubs_kernels_back(hub, tmp_path):
    model = loaded(tiny.build("llama"), tmp_path)
    step(model)
    expected, attributes = hub.copy(), [set(vars(x)) for x in model.modules()]
    tw.hf.disable(tw.hf.enable(tw.hf.enable(model).eval()).train())
    hub.clear()
    assert step(model)[0] == [] and hub == expected
    assert [set(vars(x)) for x in model.modules()] == attributes


@pytest.mark.parametrize("before", [True, False])
def test_a_kernel_that_the_user_chose_stays(before, hub, tmp_path, monkeypatch):
    model = loaded(tiny.build("llama"), tmp_path).train()
    own = repository(FromTheUser, monkeypatch)
    if not before:
        tw.hf.enable(model)
    with kernels.use_kernel_mapping({"RMSNorm": {DEVICE.type: own}}, inherit_mapping=False):
        kernels.kernelize(model, mode=kernels.Mode.TRAINING, device=DEVICE.type)
    report = step(tw.hf.enable(model) if before else model)[1]
    assert hub.count("own") == 5 and {row.runs_on for row in report if row.part == "norm"} == {"PyTorch"}


def test_a_wrapper_around_a_hubs_kernel_is_the_users(hub, tmp_path):
    model, calls = loaded(tiny.build("llama"), tmp_path).train(), []
    for module in (model.model.layers[0].mlp.act_fn, model.model.norm):
        module.forward = types.MethodType(lambda _, x, inner=module.forward: calls.append(1) or inner(x), module)
    step(tw.hf.enable(model))
    assert len(calls) == 2


def test_copies_keep_their_own_parts_and_are_freed_at_once(hub, tmp_path):
    model = tw.hf.enable(loaded(tiny.build("llama"), tmp_path), logits=False)
    torch.save(model, file := io.BytesIO())
    copies = [copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)]
    expected, alive = step(model), weakref.ref(model)
    gc.collect()
    del model
    assert alive() is None and [step(x) for x in copies] == [expected] * 2


@pytest.mark.parametrize("setting", ["YES", "NO"])
def test_compare_gives_stock_the_kernels_that_loading_would(setting, hub, tmp_path, monkeypatch):
    monkeypatch.setenv("USE_HUB_KERNELS", setting)
    tiny.build("qwen3").config.save_pretrained(tmp_path)
    done = run("compare", tmp_path, "--length", 16, "--steps", 1, "--lora", 2)
    assert done.exit_code == 0 and ("RMSNorm" in hub) == (setting == "YES"), done.output


@pytest.mark.slow
def test_a_loaded_model_compiles_to_one_graph(hub, tmp_path):
    torch.compiler.reset()
    ours = tw.hf.enable(loaded(stock := tiny.build("qwen3"), tmp_path)).train()
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    inputs = {"input_ids": tiny.tokens(), "use_cache": False}
    assert_same(results(ours, compiled(**inputs).logits), tiny.run(stock, inputs))
    assert not hub
