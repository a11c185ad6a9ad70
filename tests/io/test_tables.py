import pytest

from sbi_vm import InputError
from sbi_vm.io.folders import staged
from sbi_vm.io.tables import read_table


def read(tmp_path, content):
    path = tmp_path / "table.csv"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return read_table(path, ["Q2", "t"])


@pytest.mark.parametrize(
    "content",
    [
        "Q2,t\n1.5,-0.25\n2,-1\n",
        "\ufeffQ2,t\r\n1.5,-0.25\r\n2,-1",
        "Q2;t\n1,5;-0,25\n2;-1\n;\n",
        "q2\tT\n1.5\t−0.25\n\n2\t-1\n",
        "# Q2 t\n  1.5  -2.5e-1\n 2 -1\n",
        'Results by Q2 and t\n\n"Q2", "t" \n"1.5", -0.25 \n# note\n2, -1\n',
        "t,note,Q2,\n-0.25,a,1.5,\n-1,b,2,\n",
        "t,note,Q2\n-0.25,run #3,1.5\n-1,b,2\n",
        "Q2\tt\r\n1.5\t-0.25\r\n2\t-1\r\n".encode("utf-16"),
        "\ufeffQ2,t\n1.5,-0.25\n2,-1\n".encode("utf-16-be"),
        "# r\xe9sultats\nQ2,t\n1.5,-0.25\n2,-1\n".encode("latin-1"),
    ],
)
def test_files_as_people_save_them(tmp_path, content):
    table = read(tmp_path, content)
    assert table.finite("Q2").tolist() == [1.5, 2]
    assert table.finite("t").tolist() == [-0.25, -1]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no header line"),
        (b"\x89HDF\r\n\x1a\n\0\0\0\0Q2,t\n", "binary file of unknown kind"),
        ("Q^2,x\n1,2\n", "found: Q\\^2, x\\). Is it 'Q\\^2'"),
        ("Q2,t\n1,5,-0,25\n", "same number of fields"),
        ("Q2,t\n1,2\n1,2,3\n", "same number of fields"),
        ("Q2,t,t\n1,2,3\n", "more than one column"),
        ("Q2,t\n1,2\n2 GeV,3\n", "'2 GeV' in data row 2"),
        ("Q2,t\n1,2\nnan,nan\n", "data row 2"),
        ("Q2,t\n1,2\n#DIV/0!,3\n", "data row 2"),
    ],
)
def test_unreadable_files_name_the_cause(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, content).finite("Q2")


def test_a_failed_write_leaves_earlier_files_whole(tmp_path):
    def write_and_fail():
        with staged(tmp_path) as scratch:
            (scratch / "a").write_text("new")
            raise KeyboardInterrupt

    (tmp_path / "a").write_text("old")
    with pytest.raises(KeyboardInterrupt):
        write_and_fail()
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]
