import os
import tempfile
from pathlib import Path

import pytest

from chainer_det.errors import UserError
from chainer_det.files import cached_copy, decode


def test_a_cached_copy_is_whole_wherever_it_can_be_written(monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", os.getcwd())
    cached_copy(Path("cache"), "a/b", b"content").write_bytes(b"damaged")
    assert cached_copy(Path("cache"), "a/b", b"content") == Path("cache/a/b")
    assert Path("cache/a/b").read_bytes() == b"content"
    Path("closed").touch()  # A file where a folder must go stops even root.
    assert cached_copy(Path("closed"), "a/b", b"other").read_bytes() == b"other"


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32"])
def test_a_class_list_in_an_unread_encoding_is_refused(encoding):
    with pytest.raises(UserError, match="save it as UTF-8"):
        decode("cat\r\ndog".encode(encoding), Path("classes.txt"))
