"""Says what is wrong in a config in plain words: which entry, and what to type instead."""

from __future__ import annotations

import difflib
import re
from collections.abc import Collection, Mapping
from typing import Any

import msgspec
import tomlkit
from msgspec import Struct, inspect

_SHOWN_CHARS = 80
_ASSIGNMENT = re.compile(r"([\w-]+)\s*([=:]?)\s*(.*)")
_MODEL_HEADER = re.compile(r"\[models\.([^\"'\]]+)\]")
_BLANKS = " \t"
_CURLY_QUOTES = "“”„‘’«»"
FLAGS_IN_GIB = ("host_memory", "keep_gib")
_FLAGS_IN_SECONDS = ("drain", "max_queued_work", "max_stall", "queue_timeout", "think", "token_gap")
_SECONDS_IN: dict[str, float] = {"ms": 0.001, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600}
_THOUSANDS: dict[str, float] = {"k": 1e3, "m": 1e6}
_UNITS_OF: dict[str, dict[str, float]] = {
    "keep_days": {"d": 1, "days": 1},
    **{name: {"k": 1024} for name in ("kv_tokens", "max_tokens", "num_predict")},
}
# The other servers' names for a setting.
_SYNONYMS = dict.fromkeys(("num_ctx", "n_ctx", "ctx_size", "max_model_len"), "kv_tokens") | {
    **dict.fromkeys(("max_tokens", "n_predict"), "num_predict"),
    **dict.fromkeys(("model", "path", "file"), "source"),
    "parallel": "slots",
    "temp": "temperature",
}


def format_toml_value(value: object) -> str:
    """A value as it is typed in TOML, for a message."""
    if isinstance(value, dict | list):
        return "a table" if isinstance(value, dict) else "this list"
    return tomlkit.item(value).as_string()[:_SHOWN_CHARS]


def model_header(name: str) -> str:
    return f"[models.{tomlkit.key(name[: 2 * _SHOWN_CHARS]).as_string()}]"


def describe_number_range(whole: bool, least: float | None, most: float | None) -> str:
    """Describes a numeric setting. A bound that nobody would reach is left out."""
    kind = "a whole number" if whole else "a number"
    if least is None:
        return kind
    if most is None or most >= 1e9:
        return f"{kind} of at least {least:g}"
    return f"{kind} from {least:g} to {most:.10g}"


def number_format_hint(name: str, value: object) -> str:
    """A sentence on how a number is written, where `value` is text that may stand for one.

    It never says only to drop a unit, which would make "5m" five seconds and "60k" sixty.
    """
    if not isinstance(value, str) or not re.match(r"\s*\d", value):
        return ""
    is_time = name.endswith("_s") or name in _FLAGS_IN_SECONDS
    factors = {"": 1} | (_SECONDS_IN if is_time else _UNITS_OF.get(name, _THOUSANDS))
    found = re.fullmatch(r"(\d{1,12}(?:\.\d{1,12})?) ?([a-z]*)", value.lower())
    if found and found[2] in factors:
        return f" Type `{name} = {float(found[1]) * factors[found[2]]:.15g}`."
    unit = "seconds" if is_time else "GiB" if name in FLAGS_IN_GIB else ""
    return f" Type it in {unit or 'full'}, as digits with no quotes."


def _describe(kind: inspect.Type) -> str:
    match kind:
        case inspect.Metadata(extra_json_schema={"description": str(description)}):
            return description
        case inspect.UnionType():
            choices = (one for one in kind.types if not isinstance(one, inspect.NoneType))
            return ", or ".join(map(_describe, choices))
        case inspect.FloatType(gt=0):
            return "a number above 0"
        case inspect.IntType() | inspect.FloatType():
            return describe_number_range(isinstance(kind, inspect.IntType), kind.ge, kind.le)
        case inspect.LiteralType():
            return " or ".join(map(format_toml_value, kind.values))
        case inspect.BoolType():
            return "true or false, without quotes"
    return 'a list of texts, such as ["a", "b"]'


def closest_setting_name(name: str, known: Collection[str]) -> str | None:
    """The setting that a misspelled name most likely means."""
    plain = name[:_SHOWN_CHARS].lower().replace("-", "_")
    if _SYNONYMS.get(plain) in known:
        return _SYNONYMS[plain]
    return next(iter(difflib.get_close_matches(plain, list(known), 1)), None)


def find_entry_problem(
    entry: Mapping[str, Any], kind: type[Struct], where: str, homes: Mapping[str, str]
) -> str | None:
    """The first fault of a table. `homes` says where the settings of other tables belong."""
    fields = {field.encode_name: field for field in msgspec.structs.fields(kind)}
    for name, value in entry.items():
        if name not in fields:
            if name in homes:
                fix = f"Move it {homes[name]}."
            elif near := closest_setting_name(name, fields):
                fix = f"Did you mean `{near}`?"
            else:
                fix = f"There are: {', '.join(fields)}."
            return f"`{name[:_SHOWN_CHARS]}` is not a setting {where}. {fix}"
        try:
            msgspec.convert(value, fields[name].type)
        except msgspec.ValidationError:
            wanted = _describe(inspect.type_info(fields[name].type))
            given = (
                "" if name == "sha256" else f", not {format_toml_value(value)}"
            )  # It may be the key itself.
            fix = number_format_hint(name, value) if "number" in wanted else ""
            return f"`{name}` {where} must be {wanted}{given}.{fix}"
    missing = (name for name, field in fields.items() if field.required and name not in entry)
    return next((f"`{name}` is missing {where}. Add it." for name in missing), None)


def explain_syntax_error(text: str, error: Exception) -> str:
    """What to do about a line that is not TOML. A value is never repeated: it may be a secret."""
    lines = text.rstrip().split("\n")
    found = re.search(r"at line (\d+)", str(error))
    number = min(int(found[1]), len(lines)) if found else len(lines)
    return f"line {number} {_line_problem(lines[number - 1].strip(_BLANKS), str(error))}"


def _line_problem(line: str, error: str) -> str:
    if re.match("Cannot (overwrite|declare|mutate|redefine)|Duplicate", error):
        return "sets again what an earlier line has set. Keep one of the two."
    if any(quote in line for quote in _CURLY_QUOTES):
        return 'has curly quotes. Type straight ones: "text".'
    if re.search(r"[^\S \t]|[\u200b\ufeff]", line):
        return "has an invisible character, such as a no-break space. Type the line again."
    if header := _MODEL_HEADER.match(line):
        return f"needs quotes around the model's name. Type `{model_header(header[1].strip())}`."
    if line.startswith("["):
        return "is not a heading. Type one such as [server], [models.NAME] or [[keys]]."
    if "end of document" in error and "=" not in line:
        return "ends the file too early. Close any open quote or bracket."
    if not (assignment := _ASSIGNMENT.fullmatch(line)):
        return "is not a setting. Type `name = value`, or begin a comment with #."
    name = assignment[1][:_SHOWN_CHARS]
    sign = assignment[2]
    value = assignment[3]
    if sign != "=":
        return f"has no equals sign. Type `{name} = ...`."
    if value.lower() in ("true", "yes", "on", "false", "no", "off"):
        return f'is not valid. Type `{name} = true` or `false`, or text in quotes: "{value}".'
    if "\\" in value:
        return f"has a backslash in double quotes. Use single ones: `{name} = '...'`."
    if re.fullmatch(r"[\d.,_ ]+", value):
        return f"has a number that cannot be read. Type `{name}` as in 65536 or 0.5."
    return f'has no whole value. Put text in quotes, as in `{name} = "..."`, and a list in [ ].'
