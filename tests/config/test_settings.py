import numpy as np
import pytest
from torch.optim import SGD

from rankpool.config.settings import as_flags, as_plain, read_flags
from rankpool.errors import InputError


@pytest.mark.parametrize(
    ("flags", "settings"),
    [
        ([], {}),
        (["--data.root", "007"], {"data.root": "007"}),
        (["--model.init_args.pool=a=b"], {"model.pool": "a=b"}),
        (["--plugins", "a", "b", "--x", "-1"], {"plugins": ["a", "b"], "x": "-1"}),
        (["-c", "a", "--config=b"], {"config": ["a", "b"]}),
        (["--x=[1e-3, {a: null}]", "--y=None"], {"x": [0.001, {"a": None}], "y": None}),
        (["--x={'a': None, 'b': [True, 'None']}"], {"x": {"a": None, "b": [True, "None"]}}),
        (["--x+=A", "--x+=B", "--x.n=1"], {"x+": ["A", {"class_path": "B", "n": "1"}]}),
    ],
)
def test_flags_are_told_from_a_file_before_or_after_them(flags, settings):
    assert (
        read_flags(["s.yaml", *flags]) == read_flags([*flags, "s.yaml"]) == (settings, ["s.yaml"])
    )
    assert read_flags(as_flags(settings)) == (settings, [])


def test_a_flag_without_a_value_is_refused():
    with pytest.raises(InputError, match=r"--data\.flip needs a value"):
        read_flags(["--data.flip", "--x=1"])


def test_python_values_become_plain_data_or_are_refused(tmp_path):
    given = [SGD, tmp_path, np.float64(0.5), np.arange(2), range(2), (1, 2)]
    assert as_plain(given) == ["torch.optim.sgd.SGD", str(tmp_path), 0.5, [0, 1], [0, 1], [1, 2]]
    with pytest.raises(InputError, match="a set object cannot be"):
        as_plain({"model.network": set()})
