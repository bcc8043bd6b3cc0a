import pytest

from rankpool.studies.launch import split_file


@pytest.mark.parametrize(
    "flags", [[], ["--data.root", "d"], ["--data.root=d"], ["--plugins", "a", "b", "--x", "-1"]]
)
def test_the_file_may_come_before_or_after_the_flags(flags):
    assert split_file(["s.yaml", *flags]) == split_file([*flags, "s.yaml"]) == ("s.yaml", flags)
    assert split_file(flags) == (None, flags)
