"""Compare strings that differ only in whitespace, Unicode normal form or case."""

import os
import unicodedata
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable
from difflib import get_close_matches
from pathlib import Path
from typing import Any

# A warning points at the first caller outside this directory.
_PACKAGE_DIRECTORY = f"{Path(__file__).parents[1]}{os.sep}"
# The zero-width space and the byte order mark, which str.split does not count as whitespace.
_ZERO_WIDTH_CHARACTERS = dict.fromkeys([0x200B, 0xFEFF])
# How spreadsheets and data frames print a missing value. No class or group has such a name.
_MISSING_MARKERS = frozenset(["#N/A", "#NA", "#NULL!", "#VALUE!", "#REF!", "#DIV/0!", "<NA>", "\\N"])
# These often mark a missing value too, but can be names: NA is also North America and Namibia.
_AMBIGUOUS_MARKERS = frozenset(["NA", "N/A", "n/a", "NaN", "nan", "NaT", "NULL", "null"])
# A column of identifiers can have thousands of collisions.
_MAX_EXAMPLES = 3


def _normalize_text(value: str | bytes) -> str:
    """Collapse whitespace and compose accents, so that text which prints alike compares equal."""
    text = value.decode(errors="surrogateescape") if isinstance(value, bytes) else value
    if not text.isascii():
        text = unicodedata.normalize("NFC", text.translate(_ZERO_WIDTH_CHARACTERS))
    return " ".join(text.split())


def _fold_case(value: str | bytes) -> str:
    """Normalize ``value``, and remove differences of case and of compatibility forms such as ligatures."""
    return unicodedata.normalize("NFKC", _normalize_text(value)).casefold()


def format_column_hint(name: Any, columns: Iterable[Any], table_name: str) -> str:
    """Name the column most similar to ``name``, ignoring case, whitespace and Unicode normal form."""
    column_by_key = {_fold_case(str(column)): column for column in columns}
    (key,) = get_close_matches(_fold_case(str(name)), column_by_key, n=1, cutoff=0)
    column = column_by_key[key]
    hint = f"The nearest in {table_name} is {column!r}."
    if str(column) != str(name) and _normalize_text(str(column)) == _normalize_text(str(name)):
        hint += f" They differ only in whitespace or in Unicode normal form: {name!a} and {column!a}."
    return hint


def _describe_collisions(
    texts: list[Any], known_texts: list[Any], get_key: Callable[[Any], str], quote: Callable[[Any], str]
) -> str:
    """List the values that share a key, unless all are in ``known_texts``. Return "" if there are none."""
    texts_by_key = defaultdict(list)
    for text in [*known_texts, *texts]:
        texts_by_key[get_key(text)].append(text)
    collisions = [each for each in texts_by_key.values() if len(each) > 1 and each[-1] not in known_texts]
    return "; ".join(" and ".join(map(quote, each)) for each in collisions[:_MAX_EXAMPLES])


def _select_texts(values: Any) -> list[Any]:
    """Return the strings in the array ``values``, which may be None."""
    if values is None or values.dtype.kind not in "OSTU":
        return []
    return [value for value in values.tolist() if isinstance(value, str | bytes)]


def check_spelling(values: Any, name: str, known_values: Any = None) -> None:
    """Check that the distinct classes or groups in the array ``values`` are not artifacts of their spelling.

    Raise ValueError for what cannot be intended, and warn of what can. ``known_values`` are the classes of
    a fitted model, which ``values`` are compared with but which are not checked themselves.
    """
    known_texts = _select_texts(known_values)
    texts = [text for text in _select_texts(values) if text not in known_texts]
    if collisions := _describe_collisions(texts, known_texts, _normalize_text, ascii):
        raise ValueError(
            f"{name} has values that differ only in whitespace or in Unicode normal form: {collisions}. "
            "Make them equal, with str.strip and unicodedata.normalize('NFC', value)."
        )
    normalized_texts = set(map(_normalize_text, texts))
    advice = "Read it as missing, as with null_values in polars.read_csv or na_values in pandas.read_csv."
    if markers := normalized_texts & _MISSING_MARKERS:
        raise ValueError(f"{name} contains the text {min(markers)!r}, which marks a missing value. {advice}")
    if markers := normalized_texts & _AMBIGUOUS_MARKERS:
        warnings.warn(
            f"{name} contains the text {min(markers)!r}, which counts as a value like any other. "
            f"Does it mark a missing value? {advice}",
            skip_file_prefixes=(_PACKAGE_DIRECTORY,),
        )
    if collisions := _describe_collisions(texts, known_texts, _fold_case, repr):
        warnings.warn(
            f"{name} has values that differ only in case or in Unicode compatibility form: {collisions}. "
            "They count as different values. If they are one value, spell them alike.",
            skip_file_prefixes=(_PACKAGE_DIRECTORY,),
        )
