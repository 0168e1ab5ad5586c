import pytest

from fe._core.modes import parse_ds_ids, parse_modes, selects


def test_negation():
    assert parse_modes("!train") == {"eval", "test", "infer"}
    assert [selects(parse_ds_ids(["!a", "!b"]), name) for name in ("a", "b", "c", "")] == [False, False, True, True]
    assert [selects(parse_ds_ids("a"), name) for name in ("a", "b", "")] == [True, False, False]


@pytest.mark.parametrize(("mode", "message"), [("trian", "Did you mean 'train'"), (["train", "!eval"], "mixes plain")])
def test_bad_modes(mode, message):
    with pytest.raises(ValueError, match=message):
        parse_modes(mode)
