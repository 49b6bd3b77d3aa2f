import pytest
from released.recipes import RELEASES

pytest.register_assert_rewrite("released.checks")


@pytest.fixture(params=RELEASES)
def release(request):
    """Each release in turn, by the name of its folder."""
    return request.param
