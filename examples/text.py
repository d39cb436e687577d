"""Reads training text as bytes of UTF-8, whatever it was saved as."""

import codecs
from pathlib import Path

MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}


def decode(raw: bytes) -> str:
    """Follows a byte-order mark. Without one: UTF-16 if every other byte is mostly 0, then UTF-8, then Windows-1252.

    Text in any other encoding comes out as a consistent respelling, which a model of bytes learns just as well.
    """
    for mark, encoding in MARKS.items():
        if raw.startswith(mark):
            return raw.decode(encoding, errors="replace")
    even, odd = raw[::2].count(0), raw[1::2].count(0)
    if abs(even - odd) > len(raw) // 8:
        return raw.decode("utf-16-be" if even > odd else "utf-16-le", errors="replace")
    text = raw.decode("utf-8", errors="replace")
    damaged, wide = text.count("\ufffd"), sum(not character.isascii() for character in text) if "\ufffd" in text else 0
    if 2 * damaged <= wide:  # UTF-8, at worst with a few bad bytes
        return text
    try:
        return raw.decode("cp1252")
    except UnicodeDecodeError:
        return raw.decode("latin-1")


def read_text(path: Path | None) -> str:
    """The file, or else the language reference that ships with Python. Stops with one line if there is no text."""
    if path is None:
        from pydoc_data.topics import topics

        return "\n".join(topics.values())
    try:
        text = decode(path.read_bytes()).replace("\r\n", "\n").replace("\r", "\n")
    except OSError as error:
        raise SystemExit(f"error: cannot read {path}: {error.strerror}") from None
    if not text.strip():
        raise SystemExit(f"error: {path} is empty")
    return text
