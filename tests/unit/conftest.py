import pytest
from hypothesis import HealthCheck, settings

from tests.virtual import virtual_time

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture
def clock():
    with virtual_time() as clock:
        yield clock
