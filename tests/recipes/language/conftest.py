import pytest

from recipes.language.sentences import write_corpus


@pytest.fixture
def corpus(tmp_path, monkeypatch):
    """The working directory, with the data that the example configs name."""
    monkeypatch.chdir(tmp_path)
    write_corpus(tmp_path)
    return tmp_path
