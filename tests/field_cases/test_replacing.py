"""A command replaces only a file of the kind that it writes, unless it is forced."""

import gzip
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import mmatune as package
from mmatune.analysis import kernel_files as foreign
from mmatune.bundle import FILES
from mmatune.errors import InputError
from mmatune.export import exporter as exports
from mmatune.files import Kind, Output
from mmatune.store import selection as stored
from mmatune.tune import single
from tests.cli import TINY, mmatune
from tests.loaded.bundles import edit, released_bundle
from tests.store.test_released_formats import VERSION_1, VERSION_2

NAMES = {
    "bundle": FILES,
    "triton": ("triton.json", "triton_configs.py"),
    "cutlass": ("gemm_cutlass.hpp", "gemm_cutlass.json"),
    "mlir": ("layouts.ttgir", "instruction.mlir"),
    "c": ("gemm_kernel.h", "gemm_kernel.cubin"),
}
KERNEL = "gemm/kernel.ptx", "gemm/launch.json"
NOTES = Kind.matching("notes", rb"notes")


@pytest.fixture(scope="module")
def db(tmp_path_factory):
    folder = tmp_path_factory.mktemp("replacing")
    (folder / "s.csv").write_text("m,n,k\n64,16,64\n")
    mmatune(
        "search", "--shapes", folder / "s.csv", *TINY, "--trials", 1, "--predict", "--db", folder / "t.db"
    )
    return folder / "t.db"


def snapshot():
    return {
        path: path.readlink() if path.is_symlink() else path.is_file() and path.read_bytes()
        for path in Path().rglob("*")
    }


def refused(*arguments):
    before = snapshot()
    said = mmatune(*arguments, status=2).stderr
    assert (snapshot(), said.count("\n")) == (before, 1)
    return said


def theirs(path):
    """Somebody's own file, as like ours as such a file may be."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    document = {"format": 2, "entry": "mine", "params": [], "results": [], "shapes": [], "cutlass": "4.2"}
    texts = {".json": json.dumps(document), ".cubin": "\x7fELF.text.mine\0", ".py": '"""Configs."""'}
    path.write_text(texts.get(path.suffix, "// My own CUTLASS kernel for mmatune to race\n"))
    return path


@pytest.mark.parametrize(
    ("format_", "name"), [(each, name) for each, names in NAMES.items() for name in names]
)
@pytest.mark.parametrize("every", [False, True])
def test_export_keeps_somebodys_own_file(db, monkeypatch, format_, name, every):
    export = "export", *["--all"] * every, "--format", format_, "--db", db, "--out", "out"
    if every and format_ != "triton":
        name = f"64x16x64-bf16/{name.replace('gemm', 'gemm_64x16x64_bf16')}"
    own = theirs(f"out/{name}").read_bytes()
    with monkeypatch.context() as patch:
        patch.setattr(exports, "ErrorBudget", None)  # where the slow work starts
        said = refused(*export)
    assert name in said and "--force" in said
    mmatune(*export, "--force")
    assert Path("out", name).read_bytes() != own
    mmatune(*export)


def test_the_list_of_shapes_left_out_is_guarded_too(db):
    theirs("out/left-out.txt")
    assert "left-out.txt" in refused("export", "--all", "--db", db, "--out", "out")


@pytest.mark.parametrize("format_", ["c", "cutlass"])
def test_the_longest_name_does_not_disguise_our_own_files(db, format_):
    export = "export", "--format", format_, "--name", "x" * 64, "--db", db, "--out", "out"
    assert mmatune(*export).stdout == mmatune(*export).stdout


@pytest.mark.parametrize("release", [VERSION_1, VERSION_2])
def test_a_bundle_of_an_earlier_release_is_ours(db, release):
    released_bundle(Path("out"), release)
    mmatune("export", "--db", db, "--out", "out")
    assert "sha256" in json.loads(Path("out/best.json").read_text())


def test_whatever_else_the_last_release_wrote_is_ours(db):
    written = json.loads(gzip.decompress((VERSION_2 / "exports.json.gz").read_bytes()))
    for name, text in written.items():
        Path(name).write_text(text)
    for format_ in NAMES:
        mmatune("export", "--format", format_, "--db", db, "--out", ".")
    mmatune("export", "--all", "--db", db, "--out", ".")
    mmatune("report", "--db", db, "--html", "page.html")
    assert (
        len(written) == 9 and [name for name, text in written.items() if Path(name).read_text() == text] == []
    )


@pytest.mark.parametrize("name", FILES)
def test_a_file_of_a_bundle_that_was_edited_is_its_editors(db, name):
    mmatune("export", "--db", db, "--out", "out")
    path = Path("out", name)
    if name == "best.json":
        edit(path, lambda best: best["results"][0]["config"].update(stages=99))
    else:
        path.write_bytes(path.read_bytes() + b"\n")
    assert name in refused("export", "--db", db, "--out", "out")
    path.unlink()
    mmatune("export", "--db", db, "--out", "out")


def test_an_export_that_was_killed_midway_is_not_taken_for_an_edit(db):
    mmatune("emit", "64x16x128", *TINY, "--out", "out")
    mmatune("export", "--db", db, "--out", "out/.mmatune-pending")
    shutil.move("out/.mmatune-pending/launch.json", "out/launch.json")
    mmatune("export", "--db", db, "--out", "out")
    assert sorted(path.name for path in Path("out").iterdir()) == sorted(FILES)


def test_emit_refuses_before_it_makes_a_kernel(monkeypatch):
    emit = "emit", "64x16x64", *TINY, "--out", "out"
    theirs("out/kernel.ptx")
    with monkeypatch.context() as patch:
        patch.setattr(single, "emit", None)
        assert "kernel.ptx" in refused(*emit)
    mmatune(*emit, "--force")
    assert Path("out/kernel.ptx").read_text().startswith("// mmatune")


def test_python_exports_by_the_same_rule(db):
    won = stored.Selection(db).winner()
    tuned, own = package.Tuned(won.result, won.kernel), theirs("out/kernel.ptx").read_text()
    with pytest.raises(InputError, match=r"kernel\.ptx"):
        tuned.export("out")
    assert (Path("out/kernel.ptx").read_text(), len(list(Path("out").iterdir()))) == (own, 1)
    assert (tuned.export("out", force=True) / "kernel.ptx").read_text() == won.kernel.ptx


def test_emulate_keeps_a_database_and_its_own_inputs(db, monkeypatch):
    mmatune("export", "--db", db, "--out", "gemm")
    shutil.copy(db, "trials.db")
    np.save("a.npy", np.ones((64, 64), np.float32))
    os.link("a.npy", "same.npy")
    emulate = "emulate", *KERNEL, "--input", "a=a.npy", "--output"
    with monkeypatch.context() as patch:
        patch.setattr(foreign, "emulate", None)
        for name in ("trials.db", "a.npy", "same.npy", "gemm/../a.npy", *KERNEL, "nowhere/d.npy", "gemm"):
            assert name in refused(*emulate, name)
    for arguments in (["d.npy"], ["d.npy"], ["trials.db", "--force"], ["a.npy", "--force"]):
        mmatune(*emulate, *arguments)
        assert np.load(arguments[0]).shape == (64, 16)


@pytest.mark.parametrize("text", ["m,n,k\n1,2,3\n", "<!doctype html>\n<html><title>Mine</title></html>"])
def test_a_report_replaces_only_its_own_page(db, monkeypatch, text):
    report = "report", "--db", db, "--html", "shapes.csv"
    Path("shapes.csv").write_text(text)
    with monkeypatch.context() as patch:
        patch.setattr(stored, "Store", None)
        assert "shapes.csv" in refused(*report)
    mmatune(*report, "--force")
    mmatune(*report)
    assert "64x16x64" in Path("shapes.csv").read_text()


@pytest.mark.parametrize("target", ["notes.txt", "missing.txt"])
def test_a_link_is_replaced_only_by_force_and_never_followed(target):
    Path("notes.txt").write_text("notes")
    (link := Path("link")).symlink_to(target)
    with pytest.raises(InputError, match="symbolic link"):
        Output(link, NOTES)
    Output(link, NOTES, force=True).write(b"new")
    assert snapshot() == {Path("notes.txt"): b"notes", link: b"new"}


def test_a_link_in_an_export_is_kept_and_one_to_its_folder_is_followed(db):
    Path("real").mkdir()
    Path("out").symlink_to("real")
    mmatune("export", "--db", db, "--out", "out")
    Path("real/kernel.ptx").rename("mine.ptx")
    Path("real/kernel.ptx").symlink_to("../mine.ptx")
    assert "kernel.ptx" in refused("export", "--db", db, "--out", "out")


def test_not_even_force_replaces_a_pipe_or_a_device(db):
    os.mkfifo("kernel.ptx")
    Path("link").symlink_to("kernel.ptx")
    assert "not a plain file" in refused("export", "--db", db, "--out", ".", "--force")
    with Path("redirected").open("w") as file:
        for name in ("kernel.ptx", "link", "/dev/null", f"/dev/fd/{file.fileno()}"):
            with pytest.raises(InputError, match="not a plain file"):
                Output(Path(name), NOTES, force=True)  # which only looks


def test_an_empty_file_is_free_and_one_that_appears_meanwhile_is_kept():
    (path := Path("notes.txt")).touch()
    output = Output(path, NOTES)
    output.write(b"notes 1")
    output.write(b"notes 2")
    path.write_text("theirs")
    with pytest.raises(InputError, match="it is not notes"):
        output.write(b"notes 3")
    assert snapshot() == {path: b"theirs"}
