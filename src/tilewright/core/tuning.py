"""Tuning tables: measured configurations for one kind of GPU, as JSON.

    {"version": 1, "gpu": "NVIDIA H100 80GB HBM3", "entries": {"<key>": [{"<field>": <number>, ...}, ...]}}

The user's table comes first, then one shipped for this GPU, then the built-in rules.
"""

import functools
import json
import os
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from tilewright.core.backends import warn_once
from tilewright.core.dispatch import forget_plans

VERSION = 1
SHIPPED = Path(__file__).parent.parent / "tables"

Entries = dict[str, list[dict[str, float]]]
T = TypeVar("T")


def _file_name(gpu: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", gpu.lower()).strip("-") + ".json"


def user_table(gpu: str) -> Path:
    folder = os.environ.get("TILEWRIGHT_CACHE_DIR")
    if not folder:
        folder = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "tilewright")
    return Path(os.path.expanduser(folder)) / _file_name(gpu)


def look_up(gpu: str, key: str, parse: Callable[[dict[str, Any]], T]) -> list[T] | None:
    """`parse` raises `TypeError`, `KeyError` or `ValueError` for a record that it cannot use."""
    for path in (user_table(gpu), SHIPPED / _file_name(gpu)):
        entries = _read(path, gpu)
        try:
            if key in entries:
                return [parse(record) for record in entries[key]]
        except (TypeError, KeyError, ValueError) as error:
            entries.clear()
            _ignore(path, f"its entry {key} is not valid ({error})")
    return None


def save(gpu: str, entries: Entries) -> Path:
    """Replace the user's table in one step, so that a reader never sees half of it."""
    path = user_table(gpu)
    path.parent.mkdir(parents=True, exist_ok=True)
    handle, draft = tempfile.mkstemp(dir=path.parent, prefix=path.name, suffix=".draft")
    try:
        with os.fdopen(handle, "w", encoding="utf-8") as file:
            json.dump({"version": VERSION, "gpu": gpu, "entries": entries}, file, indent=1)
            file.flush()
            os.fsync(file.fileno())
        os.chmod(draft, 0o644)
        os.replace(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)
    reload()
    return path


def reload() -> None:
    _read.cache_clear()
    forget_plans()


@functools.cache
def _read(path: Path, gpu: str) -> Entries:
    try:
        return _validated(json.loads(path.read_bytes()), gpu)
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (OSError, ValueError, RecursionError) as error:
        _ignore(path, str(error))
        return {}


def _validated(table: Any, gpu: str) -> Entries:
    if not isinstance(table, dict) or not isinstance(table.get("entries"), dict):
        raise ValueError("it is not a tuning table")
    if table.get("version") != VERSION:
        raise ValueError(f"its version is {table.get('version')!r}, and this release reads {VERSION}")
    if table.get("gpu") != gpu:
        raise ValueError(f"it was made for {table.get('gpu')!r}, not {gpu!r}")
    entries: Entries = table["entries"]
    for key, records in entries.items():
        if not isinstance(records, list) or not records or not all(map(_is_record, records)):
            raise ValueError(f"its entry {key} is not a list of configurations")
    return entries


def _is_record(record: Any) -> bool:
    return isinstance(record, dict) and all(type(x) in (int, float) and 1e-6 < x < 1e9 for x in record.values())


def _ignore(path: Path, reason: str) -> None:
    warn_once(f"tilewright ignores the tuning table {path}: {reason}. `tilewright tune` writes a new one.")
