"""The published copy of the code, as transformers' loader sees it, and what publishing leaves alone."""

import ast
from pathlib import Path

import pytest
from helpers import ROOT, digests, load
from transformers.dynamic_module_utils import get_imports, get_relative_import_files, get_relative_imports

from kimi_k3 import KimiK3Processor, TikTokenTokenizer, configuration_kimi_k3, publisher
from kimi_k3.chat import images
from kimi_k3.checkpoint.staging import update_code
from kimi_k3.demo import MODEL
from kimi_k3.publisher import ENTRY_POINTS, MODELING, PROCESSING, TOKENIZATION, needed_files, publish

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
    monkeypatch.setattr(publisher, "CODE_ROOT", published)
    monkeypatch.setattr(publisher, "imported_files", publisher.imported_files.__wrapped__)
    publish(tmp_path)
    assert digests(tmp_path) == digests(published)


def test_an_update_removes_only_unedited_files_of_ours(published, tmp_path, monkeypatch):
    folder, other = tmp_path / "model", tmp_path / "other"
    with monkeypatch.context() as patch:  # An earlier version had more files.
        patch.setattr(publisher, "source_text", lambda name: "OLD = True\n")
        patch.setattr(publisher, "needed_files", lambda _: ["old/a.py", "ops/b.py", "ops/edited.py", "linked/c.py"])
        publish(folder)
    (folder / "ops" / "my_copy.py").write_bytes((folder / "ops" / "b.py").read_bytes())
    (folder / "ops" / "edited.py").write_text("# Mine.\n" + (folder / "ops" / "edited.py").read_text())
    (folder / "linked").rename(other)
    (folder / "linked").symlink_to(other)

    update_code(folder)
    assert set(digests(folder)) - set(digests(published)) == {Path("ops/my_copy.py"), Path("ops/edited.py")}
    assert not (folder / "old").exists() and (other / "c.py").exists()


@pytest.mark.parametrize("name", ["training/loss.py", "kernels/cpu_dots.py", "publisher.py", "checkpoint"])
def test_a_file_of_the_users_own_is_never_replaced(checkpoint, tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("mine")
    before = digests(tmp_path)
    with pytest.raises(FileExistsError, match=name):
        load(checkpoint()).save_pretrained(tmp_path)
    assert digests(tmp_path) == before


def test_nothing_is_written_through_a_linked_folder(published, tmp_path):
    (tmp_path / "network").symlink_to(published / "network")
    with pytest.raises(FileExistsError, match="network is a file or a link"):
        update_code(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["network"]


def test_code_that_a_user_appends_to_a_published_file_is_published_again(tmp_path, monkeypatch):
    publish(tmp_path / "first")
    with (tmp_path / "first" / MODELING).open("a") as file:
        file.write("PATCHED = True\n")
    monkeypatch.setattr(publisher, "CODE_ROOT", tmp_path / "first")
    for folder in "second", "first":
        publish(tmp_path / folder)
        assert (tmp_path / folder / MODELING).read_text().count("PATCHED = True") == 1


@pytest.mark.parametrize(("kind", "entry_point"), [(TikTokenTokenizer, TOKENIZATION), (KimiK3Processor, PROCESSING)])
def test_a_tokenizer_or_processor_saves_its_own_code_and_leaves_a_models_alone(tmp_path, kind, entry_point):
    kind.from_pretrained(MODEL).save_pretrained(tmp_path)
    code = {path.as_posix() for path in digests(tmp_path) if path.suffix == ".py"}
    assert code == set(needed_files(entry_point)) and not code & {MODELING, "configuration_kimi_k3.py"}

    publish(tmp_path)
    (tmp_path / "chat" / "chat_format.py").write_text("# This is the model's, from another version.")
    before = digests(tmp_path)
    kind.from_pretrained(MODEL).save_pretrained(tmp_path)
    assert digests(tmp_path) == before


def test_the_processor_and_the_model_merge_the_same_patches():
    assert images.MERGE_SIZE == configuration_kimi_k3.MERGE_SIZE
