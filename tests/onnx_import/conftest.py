import pytest


@pytest.fixture(params=[["reference"]], ids="+".join)
def backends(request):
    return request.param
