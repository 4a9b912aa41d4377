import pytest

from tests.distributed.ranks import Ranks


@pytest.fixture(scope="package")
def ranks():
    yield (pool := Ranks())
    pool.close()
