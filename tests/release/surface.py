"""Describes what a program can depend on. `python -m tests.release.surface` prints it, to record a release."""

import importlib
import inspect
import json
import re
from pathlib import Path

import torch
import typer

import tilewright

MODULES = ["", ".nn", ".hf", ".distributed", ".sparse", ".sparse.patterns", ".compat", ".compat.flash_attn"]
MODULES += [".compat.triton_blocksparse", ".compat.deepspeed", ".compat.deepspeed.sparsity_config"]
MODULES += [".compat.deepspeed.matmul", ".compat.deepspeed.softmax", ".compat.deepspeed.sparse_self_attention"]


def parameters(function):
    """Each as "KIND name", and "=default" if it has one."""
    return [
        f"{p.kind.name} {p.name}" + ("" if p.default is p.empty else f"={p.default!r}")
        for p in inspect.signature(function).parameters.values()
    ]


def members(name, value):
    yield name, parameters(value)
    if inspect.isclass(value):
        for attribute, member in inspect.getmembers(value, lambda x: inspect.isfunction(x) or isinstance(x, property)):
            function = getattr(member, "fget", member)
            if not attribute.startswith("_") and function.__module__.startswith("tilewright"):
                yield f"{name}.{attribute}", parameters(function)


def signatures():
    found = {}
    for path in MODULES:
        module = importlib.import_module(f"tilewright{path}")
        own = [name for name, x in vars(module).items() if getattr(x, "__module__", "") == module.__name__]
        for name in getattr(module, "__all__", own):
            if not name.startswith("_") and callable(value := getattr(module, name)):
                found.update(members(f"{module.__name__}:{name}", value))
    return found


def flags():
    from tilewright.cli.main import app

    commands = typer.main.get_command(app).commands
    found = {name: [flag for option in command.params for flag in option.opts] for name, command in commands.items()}
    examples = Path(tilewright.__file__).parents[2] / "examples"
    for name, *shared in (["train.py"], ["finetune.py", "pretrained.py"], ["reinforce.py", "pretrained.py"]):
        source = "".join((examples / file).read_text() for file in (name, *shared))
        found[name] = re.findall(r'add_argument\(\s*"(--[\w-]+)"', source)
    return found


def schemas():
    names = sorted(name for name in torch._C._dispatch_get_all_op_names() if name.startswith("tilewright::"))
    return {name: str(getattr(torch.ops.tilewright, name.split("::")[1]).default._schema) for name in names}


def public_surface():
    from tilewright.cli.bench.command import ROWS

    return {"signatures": signatures(), "flags": flags(), "schemas": schemas(), "rows": list(ROWS)}


if __name__ == "__main__":
    print(json.dumps(public_surface(), indent=0))
