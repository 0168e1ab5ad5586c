import numpy as np
import pytest
from scipy.io import savemat

from fe._core.errors import DataError
from fe.op.numpyop.multivariate import ReadMat

IMAGE = np.arange(24, dtype=np.uint8).reshape(2, 4, 3)


@pytest.fixture
def path(tmp_path):
    savemat(tmp_path / "été.mat", {"seg": IMAGE, "label": 3}, do_compression=True)
    return tmp_path / "été.mat"


def test_reads_variables_by_output_key_or_by_name(path):
    np.testing.assert_equal(ReadMat("file", ["label", "seg"]).forward(path, {}), [[[3]], IMAGE])
    (image,) = ReadMat("file", "y", "seg", parent_path=path.parent).forward(np.str_(path.name), {})
    np.testing.assert_array_equal(image, IMAGE, strict=True)


def test_mistakes_name_the_cause(path):
    with pytest.raises(DataError, match=r"no variable 'lable', only \['seg', 'label'\]. Did you mean 'label'"):
        ReadMat("file", "lable").forward(path, {})
    with pytest.raises(FileNotFoundError, match="other.mat"):
        ReadMat("file", "seg").forward(path.with_name("other.mat"), {})
    with pytest.raises(DataError, match="needs a path"):
        ReadMat("file", "seg").forward(IMAGE, {})
    with pytest.raises(ValueError, match="one output for each variable"):
        ReadMat("file", "x", ["seg", "label"])


def test_unreadable_files(path):
    whole = path.read_bytes()
    cases = {b"": "damaged", whole[:150]: "damaged", b"text " * 99: "damaged", whole[:124] + b"\0\2IM": "version 7.3"}
    for content, message in cases.items():
        path.write_bytes(content)
        with pytest.raises(DataError, match=f"été.mat.*{message}"):
            ReadMat("file", "seg").forward(path, {})
