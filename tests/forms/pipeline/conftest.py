import pytest


@pytest.fixture(autouse=True)
def release_models(released):
    pass
