import numpy as np

from benchmarks import drop_in

PROGRAMS = """
import numpy as np
import onnxruntime

def steady(folder):
    def work(number, watch):
        with watch:
            return {"y": np.arange(3.0) + number}
    return work

def fickle(folder):
    return lambda number, watch: {"y": np.float32(len(onnxruntime.__name__))}
"""


def test_a_program_whose_answers_change_with_the_engine_gets_no_figure(tmp_path, monkeypatch, capsys):
    (tmp_path / "two_programs.py").write_text(PROGRAMS)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    from two_programs import fickle, steady

    assert not drop_in.compare({"steady": steady, "fickle": fickle}, tmp_path, rounds=1)
    good, bad = (line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines()[2:])
    assert np.float64(good[-1]) == 0 and good[3].endswith("x")
    assert bad[-1].startswith("WRONG: y")
