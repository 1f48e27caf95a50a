import pytest

from tests.loopback_hub import LoopbackHub


@pytest.fixture(scope="module")
def _served():
    """One for a module's tests: a new client takes longer than most of them."""
    with LoopbackHub() as hub, hub.in_process():
        yield hub


@pytest.fixture
def hub(_served):
    for left_over in (_served.repos, _served.requests, _served.strays):
        left_over.clear()
    _served.heal()
    yield _served
    assert not _served.strays


@pytest.fixture
def small_blocks(monkeypatch):
    """Blocks of three rows, so that miniatures have several in each row group and archive."""
    monkeypatch.setattr("hf_daod.data.streams.tables.BLOCK_ROWS", 3)
