from contextlib import closing

import pytest

from tests.bench.scripted_server import ScriptedServer


@pytest.fixture
def server():
    with closing(ScriptedServer()) as scripted:
        yield scripted
