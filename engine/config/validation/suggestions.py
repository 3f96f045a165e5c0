"""Suggests the option that a misspelt name may have meant."""

import difflib
from collections.abc import Collection

_LONGEST_NAME = 100
_SHORT_NAME = 6


def closest_name(given: str, names: Collection[str]) -> str | None:
    """Never a name that would invert the setting."""
    name = given[:_LONGEST_NAME].lower()
    stem, is_negated = name.removeprefix("no_"), name.startswith("no_")
    verb, _, rest = stem.partition("_")
    if opposite := {"enable": "disable", "disable": "enable"}.get(verb):
        same, opposed = (_closest(rest, _after(f"{each}_", names)) for each in (verb, opposite))
        if not same and opposed:
            return f"{opposite}_{opposed}" if is_negated else f"no_{opposite}_{opposed}"
        names = [each for each in names if not each.startswith(opposite)]
    elif f"enable_{stem}" in names:
        stem = f"enable_{stem}"
    else:
        names = [each for each in names if not each.startswith("disable_")]
    found = _closest(stem, names)
    return f"no_{found}" if found and is_negated else found


def _after(prefix: str, names: Collection[str]) -> list[str]:
    return [name.removeprefix(prefix) for name in names if name.startswith(prefix)]


def _closest(name: str, names: Collection[str]) -> str | None:
    # One wrong letter is a larger share of a short name.
    close = difflib.get_close_matches(name, names, n=1, cutoff=0.75 if len(name) <= _SHORT_NAME else 0.85)
    longer = [each for each in names if each.startswith(f"{name}_")]
    return next(iter(close or (longer if len(longer) == 1 else ())), None)
