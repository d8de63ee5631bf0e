"""TOOLCELL_TOKEN_FILE, as each system's shell writes it."""

import pytest

from toolcell.endpoint import default_token


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_token_file_is_read_in_each_encoding(tmp_path, monkeypatch, encoding):
    (file := tmp_path / "token").write_text("a-token\r\n", encoding)
    monkeypatch.delenv("TOOLCELL_TOKEN", raising=False)
    monkeypatch.setenv("TOOLCELL_TOKEN_FILE", str(file))
    assert default_token()().strip() == "a-token"
