"""A command replaces only what it wrote itself."""

import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from importlib.resources import files
from pathlib import Path

import pandas as pd
import pytest
from helpers import run_cli

import sbi_vm
from sbi_vm import InputError
from sbi_vm.amplitudes.bins import SkippedBin
from sbi_vm.io.folders import claimed, staged
from sbi_vm.io.products import CALIBRATION, FIT, GPD_FIT, SDME_FIT, Product
from sbi_vm.papers.reproduce import STUDIES
from sbi_vm.papers.study import Findings, Headline

RELEASED = Path(__file__).parents[1] / "data/format_1"


def save(folder, product, *names, text="new"):
    with staged(folder, product) as scratch:
        for name in names:
            (scratch / name).write_text(text)


def contents(folder):
    return {str(f.relative_to(folder)): f.read_bytes() for f in folder.rglob("*") if f.is_file()}


def visible(folder):
    return {file.name: file.read_text() for file in folder.glob("[!.]*")}


@pytest.fixture(scope="module")
def result():
    table = pd.read_csv(files("sbi_vm") / "data/compass_rho0_sdme.csv")[:23]
    return sbi_vm.fit_sdme(table, cross_checks=False, progress=False)


def test_a_result_is_replaced_whole_and_other_files_stay(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    save(tmp_path, FIT, "summary.csv", "hepdata.tar.gz", text="old")
    save(tmp_path, CALIBRATION, "calibration.csv", text="kept")
    save(tmp_path, FIT, "summary.csv")
    expected = {"notes.txt": "mine", "summary.csv": "new", "calibration.csv": "kept"}
    assert visible(tmp_path) == expected


@pytest.mark.parametrize(
    ("name", "message"),
    [("systematics.csv", "could be yours"), ("summary.csv", "was changed after it was written")],
)
def test_a_users_file_is_never_replaced(tmp_path, name, message):
    save(tmp_path, FIT, "summary.csv", "modes.csv", text="old")
    (tmp_path / name).write_text("own")
    before = contents(tmp_path)
    with pytest.raises(InputError, match=f"{name} exists already, and {message}"):
        save(tmp_path, FIT, "summary.csv", "modes.csv")
    assert contents(tmp_path) == before


@pytest.mark.parametrize("product", [SDME_FIT, GPD_FIT, None])
def test_another_commands_result_is_never_replaced(tmp_path, product):
    save(tmp_path, FIT, "summary.csv", "posterior.nc", text="old")
    with pytest.raises(InputError, match="holds the result of 'fit'"):
        save(tmp_path, product, "gpd.csv", "posterior.nc")
    assert visible(tmp_path) == {"summary.csv": "old", "posterior.nc": "old"}


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("fit-sdme table.csv --covariance out/covariance.csv", "covariance.csv"),
        ("fit-sdme table.csv", "systematics.csv"),
        ("fit analysis.toml", "summary.csv"),
        ("gpd fit out/gpd.csv", "gpd.csv"),
        ("train-surrogate mc.parquet", "surrogate.html"),
        ("train --simulations 500 --epochs 1 --jobs 1", "member_0"),
        ("calibrate", "calibration.csv"),
        ("compare", "comparison.csv"),
        ("reproduce nngpd", "noise.csv"),
        ("generate", "truth.csv"),
        ("generate --format root", "analysis.toml"),
        ("demo", "model/model.json"),
        ("demo", "compass/report.html"),
    ],
)
def test_every_command_looks_before_it_starts(tmp_path, monkeypatch, command, name):
    monkeypatch.chdir(tmp_path)
    Path("analysis.toml").write_text('meson="phi"\n[[run]]\ndata="d"\nmc="m"\nbeam_energy=6')
    (mine := Path("out", name)).parent.mkdir(parents=True)
    mine.write_text("mine")
    outcome = run_cli(*command.split(), "-o", "out")
    assert outcome.exit_code == 2
    assert f"{mine} exists already" in outcome.stderr
    assert contents(Path("out")) == {name: b"mine"}


def test_an_earlier_result_that_is_now_an_input_stays(tmp_path):
    save(tmp_path, None, "gpd.csv")
    outcome = run_cli("gpd", "fit", "cff.csv", "--at", tmp_path / "gpd.csv", "-o", tmp_path)
    assert "is an input of this command" in outcome.stderr


def test_a_folder_of_the_first_release_stays_whole(result, tmp_path):
    folder = shutil.copytree(RELEASED / "result", tmp_path / "result")
    with pytest.raises(InputError, match=r"release 0\.1 .* Choose another output folder, or move"):
        result.save(folder)
    assert contents(folder) == contents(RELEASED / "result")


def test_a_whole_result_supersedes_a_partial_one(result, tmp_path):
    result.save(tmp_path)
    partial = replace(result, skipped=[SkippedBin(1, "A bad value.", True)]).save(tmp_path)
    assert (partial / "summary.csv").exists()
    assert result.save(tmp_path) == tmp_path
    assert not partial.exists()


def test_a_second_writer_is_refused_until_the_first_is_killed(tmp_path):
    script = (
        "import sys; from sbi_vm.io.folders import staged\n"
        "with staged(sys.argv[1]): print(flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script, tmp_path], **pipes) as first:
        first.stdout.readline()
        with pytest.raises(InputError, match="another command is writing"):
            save(tmp_path, FIT, "summary.csv")
        first.kill()
    save(tmp_path, FIT, "summary.csv")
    assert {file.name for file in tmp_path.iterdir()} == {"summary.csv", ".sbi-vm.json"}
    with claimed(tmp_path, FIT), ThreadPoolExecutor() as pool:
        assert "another command" in str(pool.submit(save, tmp_path, FIT, "a").exception())


def test_a_save_that_was_cut_short_can_be_repeated(tmp_path, monkeypatch):
    product, move = Product("test", ()), Path.replace

    def fail_on_b(path, target):
        if path.name == "b":
            raise KeyboardInterrupt
        return move(path, target)

    save(tmp_path, product, "a", "b", text="old")
    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", fail_on_b)
        with pytest.raises(KeyboardInterrupt):
            save(tmp_path, product, "a", "b")
    save(tmp_path, product, "a", "b", text="last")
    assert visible(tmp_path) == {"a": "last", "b": "last"}


def test_a_full_disk_gives_a_message(result, tmp_path):
    resource = pytest.importorskip("resource")
    result.save(tmp_path)
    before, limits = contents(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before["posterior.nc"]) // 2, limits[1]))
    try:
        with pytest.raises(InputError, match="cannot write there"):
            result.save(tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(tmp_path) == before


def test_the_studies_of_one_paper_share_a_folder(tmp_path, monkeypatch):
    def study(effort):
        return Findings([Headline("R", "1.0", str(effort.quick))], [], pd.DataFrame({"x": [1]}))

    for paper in ("nngpd", "pv-inversion"):
        monkeypatch.setitem(STUDIES, paper, {"closure": study, "noise": study})
    sbi_vm.reproduce("nngpd", tmp_path, quick=True)
    sbi_vm.reproduce("nngpd", tmp_path, only=["noise"])
    assert visible(tmp_path)["headlines.csv"].split()[1:] == [
        "closure,R,1.0,True",
        "noise,R,1.0,False",
    ]
    assert len(visible(tmp_path)) == 5
    with pytest.raises(InputError, match="holds the result of 'reproduce nngpd'"):
        sbi_vm.reproduce("pv-inversion", tmp_path)
