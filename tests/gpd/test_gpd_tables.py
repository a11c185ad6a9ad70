import io

import numpy as np
import pandas as pd
import pytest
from gpd_examples import AT, POINTS, cff_table, moments, run, truth

from sbi_vm import InputError, gpd_cff, gpd_fit
from sbi_vm.gpd.tables import read_data


@pytest.fixture
def cff():
    return cff_table()


def test_cff_command(tmp_path):
    (tmp_path / "points.csv").write_text("xB,t,Q2\n0.001998001998,0.1,4\n0.6,-0.1,4\n")
    result = run("cff", tmp_path / "points.csv", "--model", "gk")
    table = pd.read_csv(io.StringIO(result.stdout))
    assert ",".join(table.columns) == "xi,t,Q2,ReH,ImH,ReE,ImE,ReHt,ImHt,ReEt,ImEt"
    assert table["ReEt"][0] == pytest.approx(13507.3870991 + 349.730421221)
    assert "data rows 2." in result.stderr


def test_errors_covariances_and_replicas_describe_the_same_noise(cff):
    paired = read_data(cff.assign(ReH_ImH_cov=0.6 * cff["ReH_err"] * cff["ImH_err"]))
    covariance = np.kron([[1, 0.6], [0.6, 1]], np.diag(cff["ImH_err"] ** 2))
    shift = paired.noise.sample(1)[0]
    expected = shift.numpy() @ np.linalg.solve(covariance, shift.numpy())
    assert paired.chi2(paired.values + shift) == pytest.approx(expected)
    assert read_data(cff, covariance=covariance).chi2(paired.values + shift) == pytest.approx(
        expected
    )

    draws = paired.draw_replicas(400)
    draws[0] *= 1000
    replicas = pd.concat(
        POINTS.assign(replica=i, ReH=row[:12], ImH=row[12:]) for i, row in enumerate(draws.numpy())
    )
    summarized = read_data(replicas)
    where = [
        (d.functionals.kind * 100 + d.functionals.t + d.functionals.xi / 10)
        for d in (summarized, paired)
    ]
    order = where[0].argsort()[where[1].argsort().argsort()]
    assert ((summarized.values[order] - paired.values) / paired.noise.errors).abs().max() < 0.25
    found = summarized.noise.batches[0][1][0][order][:, order].numpy()
    errors = paired.noise.errors.numpy()
    assert np.sqrt(found.diagonal()) == pytest.approx(errors, rel=0.2)
    assert np.mean(found.diagonal(12) / errors[:12] ** 2) == pytest.approx(0.6, abs=0.15)
    assert len(gpd_fit(replicas, at=AT).data) == 24


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.drop(columns="xi"), "'xi' or 'xB'"),
        (lambda t: t.drop(columns="ImH_err"), "'ImH_err' is missing"),
        (lambda t: t[["xi", "t", "Q2"]], "Give 'ReH', 'ImH' or both"),
        (lambda t: t.drop(columns="ImH"), "Add it, or remove 'ImH_err'"),
        (lambda t: t.assign(norm=5), "give 0.05 for 5%"),
        (lambda t: t.assign(norm=t.xi), "differs within the data set"),
        (lambda t: t.assign(ReH=t.ReH.shift()), "'ReH' is NaN or empty in data row 1"),
        (lambda t: t.assign(ReH_err=0), "above zero"),
        (lambda t: t.assign(xi=t.xi * 100), "between 0 and 1"),
        (lambda t: t.assign(flavour="c"), "'flavour' is 'c'"),
        (lambda t: t.assign(replica=1), "at least 10 replicas"),
        (lambda t: t.assign(ReH_ImH_cov=5), "product of the two errors"),
    ],
)
def test_bad_tables_are_named(cff, change, message):
    with pytest.raises(InputError, match=message):
        gpd_fit(change(cff))


def test_a_part_may_be_missing_from_some_rows(cff):
    cff.loc[:4, ["ImH", "ImH_err"]] = np.nan
    assert len(read_data(cff)) == 19


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ("ImH", "Im_H"),
        ("ImH", "Im(H)"),
        ("ImH", "H imag"),
        ("ReH", r"Re $\mathcal{H}$"),
        ("ImE", "Im E"),
        ("ReHt", "ReHtilde"),
        ("ImE_err", "dImE"),
        ("ReE_err", "ReE_std"),
        ("ReH_ImH_cov", "cov_ReH_ImH"),
        ("flavour", "quark"),
        ("flavour", "flavuor"),
        ("gpd", "GPD type"),
        ("dataset", "data set"),
        ("norm", "normalization"),
    ],
)
def test_near_misses_are_refused(ours, theirs):
    table = cff_table(["H", "E", "Ht"]).assign(
        ReH_ImH_cov=0.0, flavour="u", gpd="H", dataset="A", norm=0.1
    )
    assert len(read_data(table)) == 72
    with pytest.raises(InputError) as refusal:
        read_data(table.rename(columns={ours: theirs}))
    assert f"column '{theirs}' looks like '{ours}'" in str(refusal.value)


def test_every_reader_refuses_a_near_miss(cff):
    forward = AT[["x", "Q2"]].assign(value=1.0, err=0.1)
    for name, table in {"moments": moments([2]), "forward": forward, "at": AT}.items():
        mislabelled = table.drop(columns="gpd", errors="ignore").assign(**{"GPD type": "E"})
        with pytest.raises(InputError, match="'GPD type' looks like 'gpd'"):
            gpd_fit(cff, **{name: mislabelled})
    with pytest.raises(InputError, match="'syst' looks like a part of an error"):
        read_data(None, moments([2]).assign(syst=0.1))
    with pytest.raises(InputError, match="forward limit is at ξ = t = 0"):
        read_data(None, forward=forward.assign(t=-0.3))


def test_unused_columns_are_named(cff):
    extra = cff.assign(comment="mine", ReE=1.0, xB=0.2)
    notes = gpd_fit(extra, moments([2]).assign(pion_mass=0.14), at=AT.assign(label=1)).notes
    assert notes[0] == "Columns of the CFFs that were not used: 'comment', 'xB', 'ReE'."
    assert "'pion_mass'" in notes[1]
    assert "'label'" in notes[2]
    assert "'ReH'" in gpd_cff(cff).attrs["notes"][0]


def test_a_no_break_space_does_not_split_a_data_set(cff):
    data = read_data(cff.assign(dataset=["Hall A", "Hall\xa0A"] * 6))
    assert [dataset.name for dataset in data.datasets] == ["Hall A"]


def test_gk_is_refused_near_its_pole():
    with pytest.raises(InputError, match=r"'Q2' is '0\.585' in data row 1"):
        gpd_cff(POINTS.assign(Q2=0.585))
    with pytest.raises(InputError, match="pole"):
        truth(AT.assign(Q2=0.6))


def test_gk_at_tiny_xi_has_the_phase_and_the_power_of_its_pomeron():
    table = gpd_cff(pd.DataFrame({"xi": [1e-8, 1e-10], "t": -0.1, "Q2": 4.0}))
    alpha = 1.10 - 0.15 * 0.1
    assert table["ImH"][1] / table["ImH"][0] == pytest.approx(100**alpha, rel=1e-3)
    phase = np.tan(np.pi * (alpha - 1) / 2)
    assert (table["ReH"] / table["ImH"]).tolist() == pytest.approx([phase] * 2, rel=5e-3)
