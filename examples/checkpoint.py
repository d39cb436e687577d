"""Saves and resumes train.py's runs with `torch.distributed.checkpoint`, on any number of processes.

A folder holds `step-N`, which gets that name only when it is all on disk. The one before is removed after that.
"""

import hashlib
import json
import os
import re
import shutil
import tempfile
import warnings
from pathlib import Path

import parallel
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict

BY_NAME = StateDictOptions(flatten_optimizer_state_dict=True)  # the optimizer's groups follow the processes
RECORD, DRAFT = "run.json", ".tilewright-draft"

warnings.filterwarnings("ignore", "torch.distributed is disabled, unavailable or uninitialized")


def saved_in(folder: Path) -> list[Path]:
    """Oldest first."""
    found = [path for path in folder.glob("step-*") if re.fullmatch(r"step-\d+", path.name)]
    return sorted(found, key=lambda path: int(path.name[5:]))


def check_folder(folder: Path, resumed: Path | None) -> None:
    """Before training, so that neither this run nor an earlier one is lost."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise SystemExit(f"error: cannot write {folder}: {error.strerror}") from None
    if saved_in(folder) and (resumed is None or resumed.resolve() != folder.resolve()):
        raise SystemExit(f"error: {folder} holds another run: pass --resume {folder}, or save somewhere else")


def digests(folder: Path) -> dict[str, str]:
    found = {}
    for path in sorted([*folder.glob("*.distcp"), *folder.glob(".metadata")]):
        with path.open("rb") as file:
            found[path.name] = hashlib.file_digest(file, "sha256").hexdigest()
    return found


def state_of(model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> dict:
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer, options=BY_NAME), strict=True))


def is_finite(state: dict, losses: list[float], ranks: parallel.Alone) -> bool:
    tensors = [x for part in state.values() for x in part.values() if torch.is_tensor(x)]
    shards = [x.to_local() if hasattr(x, "to_local") else x for x in tensors]
    faults = sum(not x.isfinite().all() for x in (*shards, torch.tensor(losses)))
    return ranks.mean(torch.tensor(float(faults), device=ranks.device)).item() == 0


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def remove(saved: Path) -> None:
    """Whatever else has been put in that folder stays."""
    for path in (*saved.glob("*.distcp"), saved / ".metadata", saved / RECORD):
        path.unlink(missing_ok=True)
    if not any(saved.iterdir()):
        saved.rmdir()


def save(folder: Path, model, optimizer, settings: dict, losses: list[float], ranks: parallel.Alone) -> None:
    draft = folder / DRAFT
    state = state_of(model, optimizer)
    if not is_finite(state, losses, ranks):
        raise SystemExit(f"error: the run has diverged by step {len(losses)}, so {folder} is left as it was")
    try:
        if ranks.rank == 0:
            shutil.rmtree(draft, ignore_errors=True)
        ranks.barrier()
        dcp.save(state, checkpoint_id=draft)  # which syncs its own files
        if ranks.rank == 0:
            earlier = saved_in(folder)
            (draft / RECORD).write_text(json.dumps({"settings": settings, "losses": losses, "files": digests(draft)}))
            sync(draft / RECORD)
            sync(draft)
            draft.rename(folder / f"step-{len(losses)}")
            sync(folder)
            if earlier:  # any older one is a copy that the user has kept
                remove(earlier[-1])
    except (OSError, dcp.CheckpointException) as error:
        causes = [cause for cause, _ in getattr(error, "failures", {}).values()] or [error]
        raise SystemExit(f"error: cannot save in {folder}: {str(causes[0]).partition(chr(10))[0]}") from None


def resume(folder: Path, model, optimizer, settings: dict) -> list[float]:
    """Returns the losses so far, one for each step."""
    if not saved_in(folder):
        cause = "it holds no saved run" if folder.is_dir() else "there is no such folder"
        raise SystemExit(f"error: cannot resume from {folder}: {cause}")
    latest = saved_in(folder)[-1]
    try:
        record = json.loads((latest / RECORD).read_bytes())
        before = dict(record["settings"])
        losses = list(record["losses"])
        files = record["files"]
        found = digests(latest)
        damaged = [name for name in files if files[name] != found.get(name)]
    except (OSError, ValueError, KeyError, TypeError):
        damaged = [RECORD]
    if damaged:
        raise SystemExit(f"error: cannot resume from {folder}: {latest / damaged[0]} is damaged or missing")
    for name, value in settings.items():
        if before.setdefault(name, False) != value:  # A record leaves out the options that its release lacked.
            raise SystemExit(f"error: cannot resume from {folder}: its {name} is {before.get(name)!r}, not {value!r}")
    state = state_of(model, optimizer)
    dcp.load(state, checkpoint_id=latest)
    set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"], options=BY_NAME
    )
    return losses
