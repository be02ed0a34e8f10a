import pytest


@pytest.fixture(params=[["reference"], ["cpu", "reference"]], ids="+".join)
def backends(request):
    return request.param
