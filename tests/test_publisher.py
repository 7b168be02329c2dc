"""The published copy of the code, as transformers' loader sees it, and what publishing leaves alone."""

import ast
from pathlib import Path

import pytest
from helpers import ROOT, digests, load
from transformers.dynamic_module_utils import get_imports, get_relative_import_files, get_relative_imports

from kimi_k3 import TikTokenTokenizer, remote_code
from kimi_k3.checkpoint.staging import update_code
from kimi_k3.demo import MODEL
from kimi_k3.remote_code import ENTRY_POINTS, MODELING, needed_files, publish

OPTIONAL_PACKAGES = {"numba", "llvmlite", "triton", "fla", "peft", "bitsandbytes", "PIL", "fcntl"}


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    folder = tmp_path_factory.mktemp("published")
    publish(folder)
    return folder


def test_the_root_has_the_entry_points_and_few_other_files():
    assert len({path.name for path in ROOT.glob("*.py")} - set(ENTRY_POINTS)) <= 4


@pytest.mark.parametrize("entry_point", ENTRY_POINTS)
def test_the_loader_finds_what_each_entry_point_needs(published, entry_point):
    found = {
        Path(path).relative_to(published).as_posix() for path in get_relative_import_files(published / entry_point)
    }
    assert found | {entry_point} == set(needed_files(entry_point))


def test_the_config_is_one_file_since_transformers_saves_it_by_itself():
    assert needed_files("configuration_kimi_k3.py") == ["configuration_kimi_k3.py"]


def test_each_file_is_its_source_with_imports_that_the_loader_does_not_follow(published):
    for name in needed_files(MODELING):
        ours, theirs = (ast.parse((folder / name).read_bytes()).body for folder in (ROOT, published))
        assert list(map(ast.dump, ours)) == list(map(ast.dump, theirs[: len(ours)]))
        assert name in ENTRY_POINTS or get_relative_imports(published / name) == []
        assert not OPTIONAL_PACKAGES & set(get_imports(published / name)), name
        assert name.count("/") <= 1 and "__init__" not in name  # `push_to_hub` uploads one level of folders.


def test_no_folder_depends_on_its_init_file_which_is_not_published():
    for folder in {Path(name).parent for name in needed_files(MODELING)} - {Path(), Path("kernels")}:
        (docstring,) = ast.parse((ROOT / folder / "__init__.py").read_text()).body
        assert isinstance(docstring, ast.Expr)


def test_publishing_a_published_copy_gives_the_same_bytes(published, tmp_path, monkeypatch):
    monkeypatch.setattr(remote_code, "CODE_ROOT", published)
    monkeypatch.setattr(remote_code, "imported_files", remote_code.imported_files.__wrapped__)
    publish(tmp_path)
    assert digests(tmp_path) == digests(published)


def test_an_update_removes_only_unedited_files_of_ours(published, tmp_path, monkeypatch):
    folder, other = tmp_path / "model", tmp_path / "other"
    with monkeypatch.context() as patch:  # An earlier version had more files.
        patch.setattr(remote_code, "source_text", lambda name: "OLD = True\n")
        patch.setattr(remote_code, "needed_files", lambda _: ["old/a.py", "ops/b.py", "ops/edited.py", "linked/c.py"])
        publish(folder)
    (folder / "ops" / "my_copy.py").write_bytes((folder / "ops" / "b.py").read_bytes())
    (folder / "ops" / "edited.py").write_text("# Mine.\n" + (folder / "ops" / "edited.py").read_text())
    (folder / "linked").rename(other)
    (folder / "linked").symlink_to(other)

    update_code(folder)
    assert set(digests(folder)) - set(digests(published)) == {Path("ops/my_copy.py"), Path("ops/edited.py")}
    assert not (folder / "old").exists() and (other / "c.py").exists()


@pytest.mark.parametrize("name", ["training/loss.py", "checkpoint"])
def test_a_file_of_the_users_own_is_never_replaced(checkpoint, tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("mine")
    before = digests(tmp_path)
    with pytest.raises(FileExistsError, match=name):
        load(checkpoint()).save_pretrained(tmp_path)
    assert digests(tmp_path) == before


def test_a_tokenizer_saves_only_its_own_code(tmp_path):
    TikTokenTokenizer.from_pretrained(MODEL).save_pretrained(tmp_path)
    code = {path.as_posix() for path in digests(tmp_path) if path.suffix == ".py"}
    assert code == set(needed_files("tokenization_kimi.py")) and MODELING not in code
