"""Brings what earlier versions of nybble saved up to date."""

from typing import Any


def upgrade_description(description: dict[str, Any], from_format: int) -> dict[str, Any]:
    """The description of a checkpoint in an earlier format, as this version would have written it.

    None stands for what the earlier format did not record.
    """
    if from_format < 2:
        settings = description["config"]
        source = settings["model.init_from"] and {"name": settings["model.init_from"], "sha256": None}
        description = description | {
            # Those runs had no start token, and no limit on the examples that were too long. They go on as they began.
            "config": settings | {"data.start_token": False, "data.max_lost_answers": 1.0},
            "data_format": 1,
            "valid": None,
            "has_chats": None,
            "origin": None,
            "code": {"parts": []},
            "source": source,
        }
    return description
