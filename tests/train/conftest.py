import buckets
import pytest


@pytest.fixture(autouse=True)
def bucket():
    """The objects behind gs:// and s3://, by bucket and key. Every test has it, so none can build a real client."""
    objects = {}
    buckets.install(objects)
    return objects
