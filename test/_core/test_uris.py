"""A path or a URI, through one type."""

import errno
import os
import pickle
import stat
import sys
from pathlib import Path

import pytest
from bucket import s3  # noqa: F401
from isolation import offline  # noqa: F401

from fe._core import files
from fe._core.files import as_path, as_text, write_file

ROUND_TRIP = """
from fe._core import files

root = files.as_path(ROOT) / "run"
assert not root.exists() and files.names_in(root) == [] and files.files_under(root) == []
for name in ("a-1.csv", "a-2.csv", "b[1].csv", "deep/er/a-3.csv"):
    files.write_file(root / name, name)
assert files.names_in(root) == ["a-1.csv", "a-2.csv", "b[1].csv", "deep"]
assert files.files_under(root / "deep") == ["er/a-3.csv"]
assert root.is_dir() and not root.is_file() and (root / "a-1.csv").is_file() and not (root / "a-").exists()
assert files.matching(root / "a-*.csv") == [root / "a-1.csv", root / "a-2.csv"]
assert files.matching(root / "**/a-3.csv") == [root / "deep/er/a-3.csv"]
assert files.matching(root / "b[1].csv") == [root / "b[1].csv"] and files.matching(root / "c*") == []
assert files.size_of(root / "a-1.csv") == 7 and (root / "b[1].csv").read_text() == "b[1].csv"
with files.local_copy(root / "b[1].csv") as copy:
    assert (copy.name, copy.read_text()) == ("b[1].csv", "b[1].csv")
(root / "a-1.csv").replace(root / "deep" / "moved.csv")
(root / "a-1.csv").unlink(missing_ok=True)
assert files.as_path(files.locate("deep/moved.csv", [files.as_text(root)])).read_text() == "a-1.csv"
assert files.locate("a-1.csv", [files.as_text(root)]) == ""
try:
    with files.atomic_path(root / "a-2.csv") as temporary:
        temporary.write_text("half")
        raise KeyError
except KeyError:
    assert (root / "a-2.csv").read_text() == "a-2.csv"
"""


@pytest.mark.parametrize("scheme", ["", "file://", "memory://"])
def test_files_are_written_listed_and_read(scheme, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(ROUND_TRIP, {"ROOT": f"{scheme}{tmp_path}"})
    assert os.listdir() == ([] if scheme == "memory://" else ["run"])


def test_files_are_written_listed_and_read_on_s3(s3):  # noqa: F811
    assert s3(f"ROOT = 's3://bucket'\n{ROUND_TRIP}\nprint(root)").stdout.strip() == "s3://bucket/run"


def test_a_uri_has_the_parts_of_a_path_and_shows_no_password():
    path = as_path("sftp://ann:hunter2@host/a/b.tar.gz/")
    assert (path.name, path.stem, path.suffix) == ("b.tar.gz", "b.tar", ".gz")
    assert as_text(pickle.loads(pickle.dumps(path.with_name("c")))) == "sftp://ann:hunter2@host/a/c"
    assert "hunter2" not in f"{path} {path!r} {path.parent.parent.name}"
    assert as_path("https://host/a.csv?sig=1").suffix == ".csv"


def test_a_uri_that_went_through_pathlib_is_refused():
    with pytest.raises(ValueError, match="'s3://bucket/run'"):
        as_path(Path("s3://bucket/run"))


@pytest.mark.parametrize(("uri", "library", "extra"), [("s3://b/a", "s3fs", "s3"), ("gs://b/a", "gcsfs", "gcs")])
def test_a_missing_extra_is_named(uri, library, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(ModuleNotFoundError, match=rf"\[{extra}\]"):
        as_path(uri)


def test_a_rewritten_file_keeps_its_permissions(tmp_path):
    write_file(tmp_path / "a", "old")
    (tmp_path / "a").chmod(0o640)
    write_file(tmp_path / "a", "new")
    assert stat.S_IMODE((tmp_path / "a").stat().st_mode) == 0o640


def test_only_a_folder_may_fail_to_sync(tmp_path, monkeypatch):
    def fail(descriptor):
        raise OSError(errno.EINVAL, "Invalid argument")

    (tmp_path / "a").touch()
    monkeypatch.setattr(os, "fsync", fail)
    files.sync(tmp_path)
    with pytest.raises(OSError, match="Invalid"):
        files.sync(tmp_path / "a")


def test_a_file_that_windows_holds_for_a_moment_is_replaced(tmp_path, monkeypatch):
    def held(source, target, replace=os.replace):
        if refusals:
            error = PermissionError(errno.EACCES, "It is being used by another process")
            error.winerror = refusals.pop()
            raise error
        replace(source, target)

    monkeypatch.setattr(os, "replace", held)
    refusals = [32, 5]
    write_file(tmp_path / "a", "new")
    refusals = [None]
    with pytest.raises(PermissionError):
        write_file(tmp_path / "a", "newer")
    assert (tmp_path / "a").read_text() == "new"
