"""Brings what earlier versions of nybble saved up to date."""

from typing import Any


def upgrade_description(description: dict[str, Any], from_format: int) -> dict[str, Any]:
    """The description of a checkpoint in an earlier format, as this version would have written it."""
    return description
