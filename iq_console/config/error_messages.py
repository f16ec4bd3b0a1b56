"""Explains a mistake in the config file to the operator: where it is, and what to type instead."""

from __future__ import annotations

import difflib
import re
from collections.abc import Collection, Mapping
from typing import Any

import msgspec
import tomlkit
from msgspec import Struct, inspect

# A message quotes at most this much of a name or a value.
_MAX_QUOTED_CHARS = 80
_ASSIGNMENT = re.compile(r"([\w-]+)\s*([=:]?)\s*(.*)")
_UNQUOTED_MODEL_HEADER = re.compile(r"\[models\.([^\"'\]]+)\]")
_INVISIBLE_CHARACTER = re.compile(r"[^\S \t]|[\u200b\ufeff]")
_CURLY_QUOTES = "“”„‘’«»"
# An invalid value of one of these is not quoted, because it may be a secret key itself.
_MAY_HOLD_SECRETS = ("sha256", "upstream", "upstream_key")

FLAGS_IN_GIB = ("host_memory", "disk_cache", "keep_gib")
# These flags are in seconds, as is every setting whose name ends in "_s".
_FLAGS_IN_SECONDS = ("drain", "max_queued_work", "max_stall", "queue_timeout", "think", "token_gap")

# These tables give the value of each unit that an operator might type after a number.
_TIME_UNITS: dict[str, float] = {"ms": 0.001, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600}
_DECIMAL_UNITS: dict[str, float] = {"k": 1e3, "m": 1e6}
_UNITS_BY_SETTING: dict[str, dict[str, float]] = {
    "keep_days": {"d": 1, "days": 1},
    "kv_tokens": {"k": 1024},
    "max_tokens": {"k": 1024},
    "num_predict": {"k": 1024},
}

# This maps the names that Ollama, llama-server and vLLM give a setting to the name used here.
_SYNONYMS = {
    "num_ctx": "kv_tokens",
    "n_ctx": "kv_tokens",
    "ctx_size": "kv_tokens",
    "max_model_len": "kv_tokens",
    "max_tokens": "num_predict",
    "n_predict": "num_predict",
    "model": "source",
    "path": "source",
    "file": "source",
    "parallel": "slots",
    "temp": "temperature",
    "url": "upstream",
    "base_url": "upstream",
    "api_base": "upstream",
    "api_key": "upstream_key",
}


def find_entry_problem(
    entry: Mapping[str, Any], struct: type[Struct], where: str, right_places: Mapping[str, str]
) -> str | None:
    """Describes the first unknown, invalid or missing setting in one TOML table, if there is one.

    `where` locates the table, as in "under [server]". `right_places` says, for the settings of
    other tables, where each belongs.
    """
    fields = {field.encode_name: field for field in msgspec.structs.fields(struct)}
    for name, value in entry.items():
        if name not in fields:
            advice = _advice_for_unknown_setting(name, fields, right_places)
            return f"`{name[:_MAX_QUOTED_CHARS]}` is not a setting {where}. {advice}"
        try:
            msgspec.convert(value, fields[name].type)
        except msgspec.ValidationError:
            expected = _describe_type(inspect.type_info(fields[name].type))
            given = "" if name in _MAY_HOLD_SECRETS else f", not {format_toml_value(value)}"
            hint = number_format_hint(name, value) if "number" in expected else ""
            return f"`{name}` {where} must be {expected}{given}.{hint}"
    for name, field in fields.items():
        if field.required and name not in entry:
            return f"`{name}` is missing {where}. Add it."
    return None


def _advice_for_unknown_setting(
    name: str, known: Collection[str], right_places: Mapping[str, str]
) -> str:
    if name in right_places:
        return f"Move it {right_places[name]}."
    closest = closest_setting_name(name, known)
    if closest:
        return f"Did you mean `{closest}`?"
    return f"There are: {', '.join(known)}."


def closest_setting_name(name: str, known: Collection[str]) -> str | None:
    """Returns the setting that a misspelled name, or another server's name, probably means."""
    normalized = name[:_MAX_QUOTED_CHARS].lower().replace("-", "_")
    if _SYNONYMS.get(normalized) in known:
        return _SYNONYMS[normalized]
    matches = difflib.get_close_matches(normalized, list(known), n=1)
    return matches[0] if matches else None


def _describe_type(type_info: inspect.Type) -> str:
    """Describes a setting's valid values for an error message, as in "a number above 0"."""
    match type_info:
        case inspect.Metadata(extra_json_schema={"description": str(description)}):
            return description
        case inspect.UnionType():
            members = [one for one in type_info.types if not isinstance(one, inspect.NoneType)]
            return ", or ".join(map(_describe_type, members))
        case inspect.FloatType(gt=0):
            return "a number above 0"
        case inspect.IntType() | inspect.FloatType():
            is_integer = isinstance(type_info, inspect.IntType)
            return describe_number_range(is_integer, type_info.ge, type_info.le)
        case inspect.LiteralType():
            return " or ".join(map(format_toml_value, type_info.values))
        case inspect.BoolType():
            return "true or false, without quotes"
    return 'a list of texts, such as ["a", "b"]'


def describe_number_range(is_integer: bool, minimum: float | None, maximum: float | None) -> str:
    """Describes a numeric setting's range. A maximum that nobody would reach is not mentioned."""
    noun = "a whole number" if is_integer else "a number"
    if minimum is None:
        return noun
    if maximum is None or maximum >= 1e9:
        return f"{noun} of at least {minimum:g}"
    return f"{noun} from {minimum:g} to {maximum:.10g}"


def number_format_hint(name: str, value: object) -> str:
    """Returns a sentence on how to type a number that was given as text, such as "5m", or else "".

    The hint never says just to drop the unit, which would turn "5m" into five seconds.
    """
    if not isinstance(value, str) or not re.match(r"\s*\d", value):
        return ""
    is_time = name.endswith("_s") or name in _FLAGS_IN_SECONDS
    units = _TIME_UNITS if is_time else _UNITS_BY_SETTING.get(name, _DECIMAL_UNITS)
    factors = {"": 1} | units
    match = re.fullmatch(r"(\d{1,12}(?:\.\d{1,12})?) ?([a-z]*)", value.lower())
    if match and match[2] in factors:
        return f" Type `{name} = {float(match[1]) * factors[match[2]]:.15g}`."
    if is_time:
        return " Type it in seconds, as digits with no quotes."
    if name in FLAGS_IN_GIB:
        return " Type it in GiB, as digits with no quotes."
    return " Type it in full, as digits with no quotes."


def format_toml_value(value: object) -> str:
    """Returns a value as it is written in TOML, shortened to fit in an error message."""
    if isinstance(value, dict):
        return "a table"
    if isinstance(value, list):
        return "this list"
    return tomlkit.item(value).as_string()[:_MAX_QUOTED_CHARS]


def model_header(name: str) -> str:
    """Returns the [models.NAME] heading of a model, with its name in quotes if TOML needs them."""
    return f"[models.{tomlkit.key(name[: 2 * _MAX_QUOTED_CHARS]).as_string()}]"


def explain_syntax_error(text: str, error: Exception) -> str:
    """Turns a TOML parser's error into advice about the line at fault.

    The advice does not quote the line's value, because that may be a secret.
    """
    lines = text.rstrip().split("\n")
    match = re.search(r"at line (\d+)", str(error))
    number = min(int(match[1]), len(lines)) if match else len(lines)
    line = lines[number - 1].strip(" \t")
    return f"line {number} {_describe_bad_line(line, str(error))}"


def _describe_bad_line(line: str, parser_message: str) -> str:
    """Guesses what is wrong with a line that is not valid TOML, as in "has curly quotes"."""
    if re.match("Cannot (overwrite|declare|mutate|redefine)|Duplicate", parser_message):
        return "sets again what an earlier line has set. Keep one of the two."
    if any(quote in line for quote in _CURLY_QUOTES):
        return 'has curly quotes. Type straight ones: "text".'
    if _INVISIBLE_CHARACTER.search(line):
        return "has an invisible character, such as a no-break space. Type the line again."
    header = _UNQUOTED_MODEL_HEADER.match(line)
    if header:
        return f"needs quotes around the model's name. Type `{model_header(header[1].strip())}`."
    if line.startswith("["):
        return "is not a heading. Type one such as [server], [models.NAME] or [[keys]]."
    if "end of document" in parser_message and "=" not in line:
        return "ends the file too early. Close any open quote or bracket."

    assignment = _ASSIGNMENT.fullmatch(line)
    if not assignment:
        return "is not a setting. Type `name = value`, or begin a comment with #."
    name, sign, value = assignment.groups()
    name = name[:_MAX_QUOTED_CHARS]
    if sign != "=":
        return f"has no equals sign. Type `{name} = ...`."
    if value.lower() in ("true", "yes", "on", "false", "no", "off"):
        return f'is not valid. Type `{name} = true` or `false`, or text in quotes: "{value}".'
    if "\\" in value:
        return f"has a backslash in double quotes. Use single ones: `{name} = '...'`."
    if re.fullmatch(r"[\d.,_ ]+", value):
        return f"has a number that cannot be read. Type `{name}` as in 65536 or 0.5."
    return f'has no whole value. Put text in quotes, as in `{name} = "..."`, and a list in [ ].'
