import random

import numpy as np
import pytest

from sbi_vm import InputError
from sbi_vm.amplitudes.settings import load_analysis
from sbi_vm.io.expressions import Expression

COLUMNS = {
    "x": np.array([-2.0, 0.5, 3.0]),
    "status": np.array([1, 2, 7], np.int8),
    "bad": np.array([0.0, 1.0, 0.0]),
    "word": np.array([2**63 + 1, 2**63, 3], np.uint64),
    "gap": np.array([2.0, np.nan, 1.0]),
}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("0 < x < 1 || x^2 > 2*pi", [0, 1, 1]),
        ("-hypot(x, 0) + (x != 3)", [-1, 0.5, -3]),
        ("9**9**9**9 + 0*x", [np.inf] * 3),
        ("-x^2", [-4, -0.25, -9]),
        ("2^-1 * x - 1 - 1", [-3, -1.75, -0.5]),
        ("(status & 2) > 0", [0, 1, 1]),
        ("status & 0x6 | 8", [8, 10, 14]),
        ("status >> 1 & 1", [0, 1, 1]),
        ("word & 1", [1, 0, 1]),
        ("(word & (1 << 63)) > 0", [1, 1, 0]),
        ("gap & 2", [2, np.nan, 0]),
        ("status * 100", [100, 200, 700]),
        ("x > 0 & status > 2 | x < -1", [1, 0, 1]),
        ("status && 2", [1, 1, 1]),
        ("!bad * x", [-2, 0, 3]),
        ("!bad + 1", [2, 1, 2]),
        ("not x > 0 and not bad", [1, 0, 0]),
        ("TMath::Abs(x) + max(x, 0)", [2, 1, 6]),
    ],
)
def test_formulas_mean_what_they_do_in_root(text, expected):
    np.testing.assert_array_equal(Expression(text)(COLUMNS.get), expected)


@pytest.mark.parametrize("text", ["status & 2 > 0", "status & 2 == 2", "x > 0 == bad > 0"])
def test_what_c_and_python_read_differently_is_refused(text):
    with pytest.raises(ValueError, match=r"differently|parentheses"):
        Expression(text)


def test_names_and_limits():
    formula = Expression("p4[best].Px() > REC::Event.time and -1 < phi < 2 * pi and phi > x")
    assert formula.columns == ["p4[best].Px()", "REC::Event.time", "phi", "x"]
    assert sorted(formula.limits("phi")) == [-1, 2 * np.pi]


def test_arithmetic_agrees_with_python():
    choose = random.Random(0).choice

    def term(depth):
        if not depth:
            return choose(["x", "2.0", "0.5", "-x"])
        text = f"{term(depth - 1)} {choose('+-*')} {term(choose(range(depth)))}"
        return choose([text, f"({text})", f"abs({text})", f"({text})**2"])

    for text in (term(4) for _ in range(300)):
        assert Expression(text)(lambda _: 1.5) == pytest.approx(eval(text, {"x": 1.5}))


def test_any_text_gives_a_value_or_a_message():
    words = (
        "x status word 1 .5 0x 0xF 1e999 1_ ٣ ( ) ( ) , + - * / ** ^ & | && || ! not and < == = <<"
    )
    words = [*words.split(), "abs", "hypot", "pi", "[0]", ".", "'", "\0", "\n", "9" * 400, "π"]
    generator, values = random.Random(0), 0
    for _ in range(6000):
        text = generator.choice(["", " "]).join(generator.choices(words, k=generator.randint(0, 6)))
        run = {"data": "d", "mc": "m", "beam_energy": 6}
        try:
            (cut,) = load_analysis({"meson": "phi", "run": [run], "cuts": text}).cuts
        except InputError:
            continue
        value = Expression(cut)(lambda name: COLUMNS.get(name, COLUMNS["x"]))
        assert value.shape in ((), (3,))
        values += 1
    assert values > 300


@pytest.mark.parametrize("text", ["(" * 499 + "1" + ")" * 499, "(0<" * 160 + "1" + "<2)" * 160])
def test_deep_nesting_is_refused(text):
    with pytest.raises(ValueError, match="too deeply"):
        Expression(text)
