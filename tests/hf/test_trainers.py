"""`enable` of Transformers' and TRL's real trainers."""

import copy
import math
import warnings
from unittest import mock

import pytest
import torch

import tilewright as tw
from tests.hf import sweep, tiny
from tests.hf.tiny import transformers
from tests.support import DEVICE
from tests.support.calls import Recorder
from tilewright.hf import compaction
from tilewright.runtime.readback import Readback

trl, datasets, peft = map(pytest.importorskip, ("trl", "datasets", "peft"))
WORDS = [f"w{i}" for i in range(tiny.VOCABULARY - 1)]
TIMES = ("time", "second", "flos", "mfu")


@pytest.fixture(autouse=True)
def exact_counts(monkeypatch):
    monkeypatch.setattr(compaction, "GRAIN", 1)


def tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({word: i for i, word in enumerate(["<end>", *WORDS])}, unk_token="<end>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>", pad_token="<end>")


def text(seed, length):
    return "".join(f" {WORDS[(seed * 31 + i * i * 7) % len(WORDS)]}" for i in range(length))


def model(family="gemma2", **changes):
    return tiny.build(family, **changes)


ROWS = {
    "SFT": lambda i: {"text": text(i, 5 + 3 * i)},
    "DPO": lambda i: {"prompt": text(i, 9 + i), "chosen": text(i + 5, 3), "rejected": text(i + 9, 2 + i)},
    "GRPO": lambda i: {"prompt": text(i, 9 + i)},
    "Distillation": lambda i: {"prompt": text(i, 4 + i)},
}


def trainer_of(kind, folder, policy=None, more=None, **options):
    options = {"max_steps": 2, "per_device_train_batch_size": 2, "bf16": False, "learning_rate": 1e-3} | options
    options |= {"use_cpu": DEVICE.type == "cpu", "report_to": "none", "logging_steps": 1, "save_strategy": "no"}
    options |= {"max_completion_length": 3} if kind in ("GRPO", "Distillation") else {}
    more, rows = dict(more or {}), datasets.Dataset.from_list([ROWS[kind](i) for i in range(4)])
    if kind == "GRPO":
        options |= {"num_generations": 2, "temperature": 0.7}
        more["reward_funcs"] = lambda completions, **_: [float(sum(map(ord, x)) % 7) for x in completions]
    settings = getattr(trl, f"{kind}Config")(str(folder), **options)
    return getattr(trl, f"{kind}Trainer")(
        policy or model(), args=settings, train_dataset=rows, processing_class=tokenizer(), **more
    )


def logs(trainer):
    with Recorder() as recorder:
        trainer.train()
    history = [
        {name: x for name, x in entry.items() if not any(word in name for word in TIMES)}
        for entry in trainer.state.log_history
    ]
    return history, {operation.__name__.partition(".")[0] for operation, _ in recorder.calls}


def reasons(trainer, part):
    return {row.reason for row in tw.hf.explain(trainer) if row.part == part}


def adapters():
    return {"peft_config": peft.LoraConfig(r=2, target_modules="all-linear")}


SETUPS = {
    "SFT": lambda: ({}, {}),
    "SFT, packed": lambda: ({"policy": model("qwen3"), "more": adapters()}, {"padding_free": True, "max_length": None}),
    "DPO": lambda: ({"more": {"ref_model": model()}}, {"use_weighting": True}),
    "DPO, with experts": lambda: ({"policy": model("mixtral"), "more": adapters()}, {}),
    "DPO, multimodal": lambda: ({"policy": sweep.multimodal("gemma3"), "more": adapters()}, {}),
    "GRPO": lambda: ({"more": adapters()}, {"beta": 0.1}),
    "Distillation": lambda: ({"more": {"teacher_model": model("granite")}}, {"beta": 0.5}),
}


@pytest.mark.parametrize("name", SETUPS)
def test_the_logged_metrics_are_stocks(name, tmp_path):
    def fresh():
        torch.manual_seed(0)
        given, options = SETUPS[name]()
        return trainer_of(name.partition(",")[0], tmp_path, **given, **options)

    expected, ours = logs(fresh())[0], fresh()
    with (
        warnings.catch_warnings(record=True, action="always") as caught,
        tw.backend("portable" if DEVICE.type == "cuda" else "reference"),
    ):
        found, ran = logs(tw.hf.enable(ours))
    assert found == [pytest.approx(entry, rel=2e-3, abs=2e-5, nan_ok=True) for entry in expected]
    assert ran & {"token_statistics_backward", "distillation"} and reasons(ours, "loss") == {""}
    assert reasons(ours, "shared prefixes") == ({""} if name.startswith(("DPO", "GRPO")) else set())
    assert not [x for x in caught if "logits" in str(x.message)]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["SFT", "DPO"])
def test_a_compiled_trainer_logs_stocks_metrics(kind, tmp_path):
    """Stock runs first, so that the compiler has code of its own for TRL's functions."""

    def fresh():
        torch.manual_seed(0)
        options = {"torch_compile": True, "torch_compile_backend": "eager", "max_steps": 3}
        return trainer_of(kind, tmp_path, model("llama", num_hidden_layers=1), adapters(), **options)

    torch.compiler.reset()
    expected = logs(fresh())[0]
    with tw.backend("reference"):
        found, ran = logs(tw.hf.enable(fresh()))
    assert found == [pytest.approx(entry, rel=2e-3, abs=2e-5, nan_ok=True) for entry in expected]
    assert "token_statistics_backward" in ran


@pytest.mark.parametrize("before", [{}, {"logits": False, "packing": False}])
def test_dpos_first_loss_is_ln_2_and_the_reference_follows_the_policy(before, tmp_path):
    policy = model("qwen3").bfloat16()
    reference = copy.deepcopy(policy)
    policy = tw.hf.enable(policy, **before) if before else policy
    trainer = tw.hf.enable(trainer_of("DPO", tmp_path, policy, {"ref_model": reference}, bf16=True, max_steps=1))
    first = logs(trainer)[0][0]
    assert first["loss"] == pytest.approx(math.log(2), abs=1e-4) and first["rewards/margins"] == 0
    assert policy.config._attn_implementation == reference.config._attn_implementation
    assert ("without_packing" in policy.config._attn_implementation) == bool(before)


@pytest.mark.parametrize("family", ["qwen3", "mixtral"])
def test_a_loaded_policy_and_the_reference_that_trl_loads_make_the_same_calls(family, tmp_path):
    model(family).save_pretrained(folder := tmp_path / "policy")
    policy = transformers.AutoModelForCausalLM.from_pretrained(folder, use_cache=False)
    trainer = tw.hf.enable(trainer_of("DPO", tmp_path, policy, max_steps=1))
    with tw.backend("reference"), Recorder() as recorder:
        trainer.train()
    calls = [(operation.__name__, [x.shape for x in args if torch.is_tensor(x)]) for operation, args in recorder.calls]
    count = [name for name, _ in calls].index("token_statistics.default") + 1
    assert calls[:count] == calls[count : 2 * count] and len(reasons(trainer, "whole layer")) == 1


@pytest.mark.parametrize("more", [dict, adapters])
def test_precomputed_scores_of_the_reference_round_as_the_policy_does(more, tmp_path):
    options = {"bf16": True, "max_steps": 1, "precompute_ref_log_probs": True}
    trainer = trainer_of("DPO", tmp_path, model("qwen3").bfloat16(), more(), **options)
    stocks = trainer.train_dataset[:]
    assert tw.hf.enable(trainer).train_dataset[:] != stocks == tw.hf.disable(trainer).train_dataset[:]
    first = logs(tw.hf.enable(trainer))[0][0]
    assert first["loss"] == pytest.approx(math.log(2), abs=1e-4) and first["rewards/margins"] == 0
    ours = trainer.train_dataset[:]
    assert tw.hf.disable(trainer).train_dataset[:] == ours  # The trained policy must not become the reference.


def test_padding_and_the_repeated_prompt_are_not_computed(tmp_path):
    trainer = tw.hf.enable(trainer_of("DPO", tmp_path, more=adapters(), max_steps=1, per_device_train_batch_size=4))
    with Recorder() as recorder:
        trainer.train()
    tokens = {args[0].shape[:2].numel() for operation, args in recorder.calls if "rms_norm." in operation.__name__}
    assert tokens == {sum((9 + i) + 3 + (2 + i) for i in range(4))}


def test_explain_says_that_a_users_loss_under_trl_builds_logits(tmp_path):
    more = {"compute_loss_func": lambda results, labels, num_items_in_batch: results.logits.square().mean()}
    tw.hf.enable(trainer := trainer_of("SFT", tmp_path, more=more)).train()
    assert "a loss of its own" in reasons(trainer, "loss").pop()
    assert "" not in reasons(trainer, "output layer with loss")


def test_a_release_that_computes_otherwise_runs_as_stock(tmp_path, monkeypatch):
    theirs = trl.trainer.utils._ChunkedLogProbFunction

    class Halved(theirs):
        @staticmethod
        def forward(ctx, hidden, *rest):
            return theirs.forward(ctx, hidden / 2, *rest)

    ours = tw.hf.enable(trainer_of("SFT", tmp_path, max_steps=1))
    monkeypatch.setattr(trl.trainer.utils, "_ChunkedLogProbFunction", Halved)
    (found, ran), (expected, _) = logs(ours), logs(trainer_of("SFT", tmp_path, max_steps=1))
    assert found[0] == pytest.approx(expected[0], rel=1e-3) and "token_statistics" not in ran
    assert "release of TRL" in reasons(ours, "loss").pop()


def test_disable_gives_a_trainer_back_whole(tmp_path):
    trainer = trainer_of("DPO", tmp_path, more={"ref_model": model()}, bf16=True, max_steps=1)
    attributes = set(vars(trainer))
    assert set(vars(tw.hf.disable(tw.hf.enable(tw.hf.enable(trainer))))) == attributes
    assert logs(trainer)[1] == set()


def test_a_refused_teacher_leaves_the_student_as_it_was(tmp_path):
    trainer = trainer_of("Distillation", tmp_path, more={"teacher_model": model("bloom")})
    with pytest.raises(ValueError, match="would not use tilewright's attention"):
        tw.hf.enable(trainer)
    assert trainer.model.config._attn_implementation == "eager"


def plain_trainer(folder, kind=transformers.Trainer, **more):
    rows = [{"input_ids": x, "labels": x} for x in tiny.tokens(4).tolist()]
    options = {
        "max_steps": 1,
        "use_cpu": DEVICE.type == "cpu",
        "report_to": "none",
        "logging_steps": 1,
        "save_strategy": "no",
    }
    return kind(
        model(), transformers.TrainingArguments(str(folder), **options), train_dataset=rows, eval_dataset=rows, **more
    )


def test_a_plain_trainer_gets_logits_only_where_it_reads_them(tmp_path):
    ours, stock = tw.hf.enable(plain_trainer(tmp_path)), plain_trainer(tmp_path)
    found, ran = logs(ours)
    assert found[0] == pytest.approx(logs(stock)[0][0], rel=1e-3) and "summed_loss" in ran
    with Recorder() as recorder:
        assert ours.evaluate()["eval_loss"] == pytest.approx(stock.evaluate()["eval_loss"], rel=1e-4)
    assert [args[2] is not None for operation, args in recorder.calls if "token_stat" in operation.__name__] == [True]
    predicted = [torch.tensor(x.predict(x.eval_dataset).predictions) for x in (ours, stock)]
    torch.testing.assert_close(*predicted, rtol=1e-3, atol=1e-3)
    assert ours.model.train()(tiny.tokens(), labels=tiny.tokens()).logits is not None


def test_a_users_loss_keeps_its_logits(tmp_path):
    class Own(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, **kwargs):
            loss, outputs = super().compute_loss(model, inputs, True, **kwargs)
            return loss + outputs.logits.square().mean()

    found, expected = logs(tw.hf.enable(plain_trainer(tmp_path, Own)))[0], logs(plain_trainer(tmp_path, Own))[0]
    assert found[0] == pytest.approx(expected[0], rel=1e-3)


def test_the_parameters_are_counted_once_for_the_same_total_of_operations(tmp_path):
    stock, ours = trainer_of("SFT", tmp_path), tw.hf.enable(trainer_of("SFT", tmp_path))
    stock.train()
    with mock.patch.object(ours.model, "num_parameters", wraps=ours.model.num_parameters) as count:
        ours.train()
    assert ours.state.total_flos == stock.state.total_flos > 0 and count.call_count == 1


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_loss_that_is_not_finite_is_left_out_of_the_log_without_asking_the_gpu(bad, tmp_path):
    class Spoilt(transformers.Trainer):
        def compute_loss(self, *args, **kwargs):
            return super().compute_loss(*args, **kwargs) + (bad if self.state.global_step == 1 else 0)

    def losses(trainer):
        trainer.args.max_steps, trainer.args.logging_steps = 3, 3
        return logs(trainer)[0][0]["loss"]

    ours = tw.hf.enable(plain_trainer(tmp_path, Spoilt))
    with mock.patch.object(Readback, "on_host", autospec=True, side_effect=Readback.on_host) as read:
        found = losses(ours)
    assert math.isfinite(found) and found == pytest.approx(losses(plain_trainer(tmp_path, Spoilt)), rel=1e-3)
    assert read.call_count >= 5 and type(ours._tr_loss) is torch.Tensor and "backward" not in vars(ours.accelerator)


@pytest.mark.parametrize("saved_whole", [None, ["norm"], ["lm_head"]])
def test_dpos_reference_spares_the_walks_and_leaves_the_adapters_as_they_were(saved_whole, tmp_path):
    def fresh():
        torch.manual_seed(0)
        config = peft.LoraConfig(r=2, target_modules="all-linear", modules_to_save=saved_whole)
        return trainer_of("DPO", tmp_path, model("qwen3"), {"peft_config": config}, max_steps=4)

    stock, ours, status = fresh(), tw.hf.enable(fresh()), peft.PeftModel.get_model_status
    watched = mock.patch.object(peft.PeftModel, "get_model_status", autospec=True, side_effect=status)
    with watched as asked, tw.backend("reference"):
        found = logs(ours)[0]
    assert found == [pytest.approx(entry, rel=2e-3, abs=2e-5) for entry in logs(stock)[0]]
    assert asked.called == bool(saved_whole) and ours.model.get_model_status() == stock.model.get_model_status()
    assert len(ours.model.get_input_embeddings()._forward_hooks) < len(
        stock.model.get_input_embeddings()._forward_hooks
    )
