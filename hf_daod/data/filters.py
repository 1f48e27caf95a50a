"""The filter on images' attributes, as in `timeofday=daytime,weather=clear`."""

from hf_daod.core.errors import UserError


def parse_filter(text: str | None) -> dict[str, str]:
    """The value that each attribute must have. No text gives no conditions."""
    conditions: dict[str, str] = {}
    for condition in text.split(",") if text else ():
        key, _, value = (part.strip() for part in condition.partition("="))
        if not key or not value or value.startswith("="):
            raise UserError(f"--filter '{text}': write each condition as NAME=VALUE, as in timeofday=daytime.")
        if conditions.setdefault(key, value) != value:
            raise UserError(f"--filter '{text}' gives {key} two values, and no image has both. Keep one.")
    return conditions


def same_value(found: object, wanted: str) -> bool:
    """Whether an attribute has the value that a condition names. Letter case doesn't count."""
    return str(found).casefold() == wanted.casefold()
