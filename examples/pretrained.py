"""Loads a Transformers model for the examples that train one, and prepares the folder to save it in."""

import argparse
import importlib.util
import os
import tempfile
from pathlib import Path

import torch

import tilewright as tw

try:
    import transformers
except ImportError:
    raise SystemExit("error: this example needs Transformers: pip install '.[hf]'") from None


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Hub name or a folder (default: %(default)s)"
    )
    parser.add_argument("--output", type=Path, metavar="FOLDER", help="a new or empty folder to save the model in")
    parser.add_argument("--seed", type=int, default=0)


def check_output(folder: Path) -> None:
    """Before training, so that neither its result nor an earlier one is lost."""
    try:
        if folder.is_dir() and any(folder.iterdir()):
            raise SystemExit(f"error: {folder} is not empty")
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise SystemExit(f"error: cannot write {folder}: {error.strerror}") from None


def check_finite(model: torch.nn.Module) -> None:
    """A trainer's log leaves out the losses that are NaN."""
    if not all(x.isfinite().all() for x in model.parameters()):
        raise SystemExit("error: the run has diverged, so nothing is saved: try a lower --learning-rate")


def load(
    name: str, rank: int | None = None, four_bit: bool = False
) -> tuple[torch.nn.Module, transformers.PreTrainedTokenizerBase]:
    """What is trained is float32, so that small updates are not rounded away. Autocast gives the kernels bfloat16.

    With a `rank`, that is only LoRA on each linear layer, whose weight may then be `four_bit`.
    """
    if name.startswith(("/", ".", "~")) and not Path(name).is_dir():
        raise SystemExit(f"error: cannot use {name}: there is no such folder")
    try:
        dtype = torch.bfloat16 if rank and torch.cuda.is_available() else torch.float32
        model = transformers.AutoModelForCausalLM.from_pretrained(
            name, dtype=dtype, **in_4_bits(dtype) if four_bit else {}
        )
        return enabled(with_lora(model, rank) if rank else model), transformers.AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError) as error:
        raise SystemExit(f"error: cannot use {name}: {str(error).splitlines()[0]}") from None


def in_4_bits(dtype: torch.dtype) -> dict[str, object]:
    """QLoRA's settings. Each process loads the model onto its own device."""
    if importlib.util.find_spec("bitsandbytes") is None:
        raise SystemExit("error: --4bit needs bitsandbytes: pip install bitsandbytes")
    options = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True, "bnb_4bit_compute_dtype": dtype}
    device = int(os.environ.get("LOCAL_RANK", 0)) if torch.cuda.is_available() else "cpu"
    return {"quantization_config": transformers.BitsAndBytesConfig(load_in_4bit=True, **options), "device_map": device}


def with_lora(model: transformers.PreTrainedModel, rank: int) -> torch.nn.Module:
    try:
        from peft import LoraConfig, get_peft_model
    except ImportError:
        raise SystemExit("error: --lora needs PEFT: pip install peft") from None
    return get_peft_model(model, LoraConfig("CAUSAL_LM", r=rank, lora_alpha=2 * rank, target_modules="all-linear"))


def enabled(model: torch.nn.Module) -> torch.nn.Module:
    try:
        return tw.hf.enable(model, logits=False)
    except ValueError:  # some models work out their loss themselves
        return tw.hf.enable(model)
