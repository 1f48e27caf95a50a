import pytest

from tests.loopback_hub import LoopbackHub


@pytest.fixture
def hub():
    with LoopbackHub() as hub, hub.in_process():
        yield hub
    assert not hub.strays


@pytest.fixture
def small_blocks(monkeypatch):
    """Blocks of three rows, so that miniatures have several in each row group and archive."""
    for layout in ("parquet", "webdataset"):
        monkeypatch.setattr(f"hf_daod.data.streams.{layout}.BLOCK_ROWS", 3)
