import pytest

from tests.support import scripted


@pytest.fixture(scope="module")
def url(tiny_folder):
    """A reply is the first word of its prompt."""
    with scripted(tiny_folder, lambda prompt: prompt.partition("\n")[2].split()[0]) as (address, _):
        yield address
