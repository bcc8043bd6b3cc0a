import pickle

import pytest

from rankpool import plugins
from rankpool.commands.pools import pools as pools_command
from rankpool.errors import InputError
from rankpool.plugins import load_plugins
from rankpool.pooling import create_pool, list_pools

pytestmark = pytest.mark.usefixtures("scratch_registry")

PLUGIN = '''
import rankpool

@rankpool.register_pool("{name}", source="[me] 2027")
class Mine(rankpool.ImportancePool2d):
    """Weighted by [bold]x squared."""

    def importance(self, x):
        return x**2
'''


def write_plugin(folder, name="mine", stem="plugin_under_test"):
    folder.mkdir(exist_ok=True)
    path = folder / f"{stem}.py"
    path.write_text(PLUGIN.format(name=name))
    return str(path)


def test_a_module_loads_once_by_name_or_path(tmp_path, monkeypatch):
    path = write_plugin(tmp_path)
    monkeypatch.chdir(tmp_path)
    load_plugins(["plugin_under_test", path, "./plugin_under_test.py"])
    assert type(pickle.loads(pickle.dumps(create_pool("mine", 3)))).__name__ == "Mine"


def test_files_may_share_a_name_or_have_an_odd_one(tmp_path):
    paths = [write_plugin(tmp_path / name, name) for name in ("first", "second")]
    paths.append(write_plugin(tmp_path, "third", stem="plugin_under_test v1.2"))
    load_plugins(paths * 2)
    assert {"first", "second", "third"} <= set(list_pools())


@pytest.mark.parametrize(
    ("name", "message"),
    [("absent.module", "neither installed"), ("absent.py", "does not exist"), ("a/b", "neither a")],
)
def test_a_missing_plugin_is_explained(name, message):
    with pytest.raises(InputError, match=message):
        load_plugins([name])


def test_a_plugins_own_missing_import_is_not_mistaken_for_it(tmp_path, monkeypatch):
    (tmp_path / "plugin_under_test.py").write_text("import absent_dependency")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ModuleNotFoundError, match="absent_dependency"):
        load_plugins(["plugin_under_test"])


def test_installed_packages_register_through_an_entry_point(tmp_path, monkeypatch):
    write_plugin(tmp_path)
    metadata = tmp_path / "mine-1.0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: mine\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text("[rankpool.pools]\nmine = plugin_under_test\n")
    monkeypatch.syspath_prepend(tmp_path)
    plugins.load_installed_plugins.cache_clear()
    assert type(create_pool("mine", 3)).__name__ == "Mine"


def test_the_command_lists_every_method_and_plugins(tmp_path, capsys):
    pools_command(["--plugins", write_plugin(tmp_path), "--channels", "8"])
    lines = capsys.readouterr().out.splitlines()
    rows = {line.split()[0]: " ".join(line.split()[1:]) for line in lines if line}
    assert set(rows) >= set(list_pools())
    assert rows["mine"] == "[me] 2027 0 Weighted by [bold]x squared."
    assert rows["ordinal"].startswith("Deliege et al. 2019 32 ")
    pools_command(["--options"])
    assert "alpha=0.5, normalize=False" in capsys.readouterr().out
