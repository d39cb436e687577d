"""Reads training text, whatever encoding it was saved in."""

import mimetypes
from pathlib import Path

import charset_normalizer


def read_text(path: Path | None) -> str:
    """The file, or else the language reference that ships with Python. Stops with one line if there is no text."""
    if path is None:
        from pydoc_data.topics import topics

        return "\n".join(topics.values())
    try:
        decoded = charset_normalizer.from_path(path).best()
    except OSError as error:
        raise SystemExit(f"error: cannot read {path}: {error.strerror}") from None
    if decoded is None:
        kind, compression = mimetypes.guess_type(path)
        named = f", and by its name {compression or kind}" if compression or (kind and "text" not in kind) else ""
        raise SystemExit(f"error: {path} is not text: it is binary data{named}")
    text = str(decoded).replace("\r\n", "\n").replace("\r", "\n")
    if not text.strip():
        raise SystemExit(f"error: {path} is empty")
    return text
