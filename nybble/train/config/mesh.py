"""The `mesh` section of a config."""

from pydantic import PositiveInt

from nybble.train.section import Section


class MeshConfig(Section):
    """How the work is divided between devices."""

    data: PositiveInt | None = None
    """Replicas of the model, each with its share of the batch; null takes the devices left."""
    fsdp: PositiveInt = 1
    """Devices that divide the batch and also the weights and the optimizer's state."""
