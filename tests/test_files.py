import os
from unittest import mock

from rl_torch.storage.files import write_atomically


def test_replace_is_retried_after_permission_error(tmp_path):
    (path := tmp_path / "file").write_bytes(b"old")
    windows_side_effects = [PermissionError, mock.DEFAULT]
    with mock.patch("os.replace", wraps=os.replace, side_effect=windows_side_effects) as replace:
        write_atomically(path, b"new")
    assert replace.call_count == 2
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"new"]
