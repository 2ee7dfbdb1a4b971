import os

import pytest

from metafit.errors import InputError
from metafit.files import check_replaceable

MARK = rb'\A\{\s*"passed":'


def test_only_an_earlier_output_may_be_replaced(tmp_path):
    (tmp_path / "earlier").write_text('{\n  "passed": true}')
    (tmp_path / "empty").touch()
    os.mkfifo(tmp_path / "pipe")
    for name in ("absent", "earlier", "empty", "pipe", "/dev/stdout"):
        check_replaceable(tmp_path / name, "report", MARK)

    (tmp_path / "manifest").write_text('{"format": 2, "passed": true}')
    (tmp_path / "link").symlink_to("manifest")
    for name in ("manifest", "link", "new/../manifest"):
        with pytest.raises(InputError, match="is not an earlier report"):
            check_replaceable(tmp_path / name, "report", MARK)
    with pytest.raises(InputError, match="it is a folder"):
        check_replaceable(tmp_path, "report", MARK)
