import pytest


@pytest.fixture(autouse=True)
def label_cache(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("HF_DAOD_CACHE", str(folder))
    return folder
