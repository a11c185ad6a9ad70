"""The learned detector, against the toy detector that it learns from."""

import pytest
import torch
from helpers import run_cli

from sbi_vm import InputError, generate_lab, train_surrogate
from sbi_vm.pseudodata.angle_files import to_frame
from sbi_vm.pseudodata.surrogate import DetectorSurrogate, residuals
from sbi_vm.simulators.vector_meson.lab_detector import ToyLabDetector, to_polar
from sbi_vm.simulators.vector_meson.lab_events import LabGenerator
from sbi_vm.simulators.vector_meson.runs import Run

GENERATOR = LabGenerator(Run(10.6), "rho0", Q2=(1.8, 2.6), xB=(0.22, 0.3), t=(-1.7, -0.5))


def test_the_surrogate_learns_a_detector(tmp_path):
    toy = ToyLabDetector()
    to_frame(GENERATOR.detect(GENERATOR.events(100_000), keep_lost=True)).to_parquet(
        tmp_path / "mc.pq"
    )
    result = run_cli("train-surrogate", tmp_path / "mc.pq", "-o", tmp_path, "--steps", 700)
    assert "Acceptance passed" in result.stdout
    assert (tmp_path / "surrogate.html").read_text().count("data:image/png") == 2

    surrogate, events = DetectorSurrogate.load(tmp_path), GENERATOR.events(20_000)
    learned, true = surrogate.acceptance(events, 10.6), toy.acceptance(events, 10.6)
    assert float(learned.mean() / true.mean()) == pytest.approx(1, abs=0.04)
    assert torch.corrcoef(torch.stack([learned, true]))[0, 1] > 0.85
    smeared = [to_polar(detector.reconstruct(events)) for detector in (surrogate, toy)]
    widths = [residuals(to_polar(events), polar)[true > 0].std(0) for polar in smeared]
    assert (widths[0] / widths[1] - 1).abs().max() < 0.2

    (tmp_path / "truth.py").write_text(
        "import torch\namplitudes = lambda Q2, xB, t: t.exp()[:, None] * torch.eye(9)[1]\n"
    )
    options = ["--detector", tmp_path, "--truth", tmp_path / "truth.py", "--meson", "rho0"]
    assert run_cli("generate", "-o", tmp_path / "out", "--events", 500, *options).exit_code == 0
    assert "0,sigma_T,0.0\n" in (tmp_path / "out/truth.csv").read_text()


def test_a_sample_without_its_lost_events_is_refused():
    with pytest.raises(InputError, match="lost events"):
        train_surrogate(to_frame(GENERATOR.detect(GENERATOR.events(20_000))))


def test_a_samples_columns_are_mapped_and_named():
    sample = to_frame(GENERATOR.detect(GENERATOR.events(20_000), keep_lost=True))
    sample = sample.rename(columns={"plus_px": "pip_x"}).assign(sector=1)
    trained = train_surrogate(sample, columns={"pip_x": "plus_px"}, steps=1, progress=False)
    assert "sector" in trained.unused
    assert "pip_x" not in trained.unused
    with pytest.raises(InputError, match="Did you mean 'pip_x'"):
        train_surrogate(sample, columns={"pip_px": "plus_px"})


def test_a_truth_of_the_wrong_shape_is_named(tmp_path):
    with pytest.raises(InputError, match="9 or 18 amplitudes"):
        generate_lab(tmp_path, truth=lambda Q2, xB, t: Q2)
