"""The types of config keys that name a folder. A plain Path would take gs://bucket for a local folder, `gs:`."""

from pathlib import Path
from typing import Annotated

import pydantic

from nybble.train.storage.remote import Remote, is_url


def _refuse_url(value: object) -> object:
    if isinstance(value, str) and is_url(value):
        raise ValueError("this must be a folder on a disk, not a URL")
    return value


def parse_location(value: object) -> Path | Remote:
    if isinstance(value, str | Remote) and is_url(str(value)):
        return Remote.parse(str(value))
    return pydantic.TypeAdapter(Folder).validate_python(value)


Folder = Annotated[Path, pydantic.BeforeValidator(_refuse_url), pydantic.AfterValidator(Path.expanduser)]
Location = Annotated[
    Path | Remote, pydantic.PlainValidator(parse_location, json_schema_input_type=str), pydantic.PlainSerializer(str)
]
