"""Reads a model's `config.json` into our dotted config keys, through the family that its `model_type` names."""

from nybble.train.errors import UserError
from nybble.train.models.families.settings import Json, Settings
from nybble.train.models.family import Family
from nybble.train.models.registry import family_of_type


def family_of(config: Json) -> Family:
    return family_of_type(config.get("model_type"))


def with_defaults(config: Json) -> Json:
    """`config` with its family's default for each name that it lacks, and with aliases resolved."""
    return family_of(config).with_defaults(config)


def settings_of(config: Json) -> Settings:
    """The keys that `config.json` sets, by their whole names, such as `model.width`."""
    family = family_of(config)
    try:
        ours = family.read_config(family.with_defaults(config) | {"quantization_config": None})
    except KeyError as error:
        raise UserError(f"config.json does not give {error}") from error
    except (TypeError, AttributeError, ValueError, ZeroDivisionError) as error:
        raise UserError(f"config.json has a value of the wrong type: {error}") from error
    options = {key.removeprefix("options."): ours.pop(key) for key in list(ours) if key.startswith("options.")}
    ours |= {"architecture": family.architecture, "options": options}
    return {f"model.{key}": value for key, value in ours.items()}


def prediction_layers(config: Json) -> tuple[str, ...]:
    """The prefixes of the tensors for multi-token prediction, which follow the last block."""
    full = with_defaults(config)
    count = full.get("num_nextn_predict_layers") or 0
    return tuple(f"model.layers.{full['num_hidden_layers'] + index}." for index in range(count))
