"""Where `fusecheck init` writes, and what it leaves alone. The quick start runs what it wrote."""

import pytest

from fusecheck.cli import main


@pytest.fixture
def repository(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def test_an_empty_folder_gets_a_test_and_a_root(repository):
    assert main(["init"]) == 0
    written = contents(repository)
    assert written.keys() == {"tests/test_fusion.py", "pyproject.toml"}
    assert main(["init"]) == 0
    assert contents(repository) == written


@pytest.mark.parametrize(
    ("name", "text", "folder"),
    [
        ("pyproject.toml", '[tool.pytest.ini_options]\ntestpaths = ["gone", "my qa"]', "my qa"),
        ("pyproject.toml", '\ufeff[tool.pytest]\r\ntestpaths = ["my qa"]\r\n', "my qa"),
        ("pytest.ini", "[pytest]\ntestpaths =\n  'my qa'\n  test", "my qa"),
        ("setup.cfg", '[tool:pytest]\ntestpaths = "my qa"', "my qa"),
        ("pyproject.toml", "[project", "test"),
        ("setup.py", "", "test"),
    ],
)
def test_the_test_goes_where_pytest_looks(repository, name, text, folder):
    (repository / "my qa").mkdir()
    (repository / "test").mkdir()
    (repository / name).write_bytes(text.encode())
    assert main(["init"]) == 0
    assert contents(repository).keys() == {name, f"{folder}/test_fusion.py"}
    assert contents(repository)[name] == text.encode()


def test_a_file_of_that_name_is_kept(repository, capsys):
    (repository / "tests").mkdir()
    (repository / "tests/test_fusion.py").write_bytes(b"mine \xff")
    assert main(["init"]) == 2
    assert "name another with --file" in capsys.readouterr().err
    assert contents(repository) == {"tests/test_fusion.py": b"mine \xff"}

    assert main(["init", "--file", "tests/test_a b.py"]) == 0
    assert "pytest 'tests/test_a b.py' --update-golden" in capsys.readouterr().out


def test_a_dangling_link_is_not_written_through(repository):
    (repository / "test_x.py").symlink_to("elsewhere.py")
    assert main(["init", "--file=test_x.py"]) == 2
    assert contents(repository) == {}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing"], "there is no folder 'missing'"),
        (["--file=notes.txt"], "name a .py file"),
        ([], "tests is not a folder"),
    ],
)
def test_a_wrong_place_is_named(repository, capsys, arguments, message):
    (repository / "tests").write_text("a script")
    assert main(["init", *arguments]) == 2
    assert message in capsys.readouterr().err
    assert contents(repository) == {"tests": b"a script"}
