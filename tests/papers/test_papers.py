"""Every study of the papers runs, at its smallest size."""

import pandas as pd
import pytest
from helpers import run_cli

from sbi_vm import reproduce
from sbi_vm.papers.reproduce import STUDIES


@pytest.mark.parametrize(("paper", "study"), [(p, s) for p in STUDIES for s in STUDIES[p]])
def test_each_study_gives_numbers_and_figures(paper, study, tmp_path):
    headlines = reproduce(paper, tmp_path, only=[study], quick=True, progress=False)
    assert headlines["ours"].str.contains(r"\d").all()
    assert not headlines["ours"].str.contains("nan|inf").any()
    assert len(pd.read_csv(tmp_path / f"{study}.csv"))
    report = (tmp_path / f"{study}.html").read_text("utf-8")
    assert "<img" in report
    assert "too small to mean anything" in report


def test_the_papers_integral_is_off_by_over_a_tenth(tmp_path):
    assert (
        run_cli("reproduce", "pv-inversion", "--only", "quadrature", "-o", tmp_path).exit_code == 0
    )
    errors = pd.read_csv(tmp_path / "quadrature.csv").groupby("truth")["error"]
    assert (errors.agg(lambda error: (error**2).mean() ** 0.5) > 10).all()


def test_a_mistyped_study(tmp_path):
    result = run_cli("reproduce", "amplitudes", "--only", "closur", "-o", tmp_path / "out")
    assert result.exit_code == 2
    assert "Did you mean 'closure'?" in result.output
