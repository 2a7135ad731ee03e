"""PaddleAPITest configs: read as people save them, never evaluated, and held to NumPy."""

from pathlib import Path

import pytest

from tensorctl_engine.check.cases import configured
from tensorctl_engine.check.cases.api_config import parse_line, read_config
from tensorctl_engine.check.framework import Target
from tensorctl_engine.check.frameworks.numpy import NUMPY
from tensorctl_engine.core.errors import FileError
from tensorctl_engine.core.place import CPU
from tests.check.broken_adapter import BROKEN
from tests.check.running import run

SAMPLE = Path(__file__).with_name("sample_config.txt")
X = 'Tensor([2, 3],"float32")'


def test_arguments_are_bound_in_paddles_order():
    line = parse_line('paddle.sum(Tensor([4, 7],"int64"), list[-1,], None, True, )', 1)
    assert line.api == "sum"
    assert line.arguments == {"x": ((4, 7), "int64"), "axis": (-1,), "dtype": None, "keepdim": True}


def test_the_sample_runs_on_numpy():
    checks = run(NUMPY, "cases", config=read_config(SAMPLE)).values()
    assert [check.status for check in checks] == ["pass"] * 7 + ["skipped"] * 2
    assert [check.reason[:8] for check in checks if check.reason] == ["line 11:", "line 12:"]


def test_a_line_finds_a_fault_with_its_own_shape_and_axes():
    (check,) = run(BROKEN, "cases/mean-float32-*", config=read_config(SAMPLE)).values()
    assert (check.status, check.expected) == ("fail", "[[[nan, nan, nan, nan, nan]]]")


@pytest.mark.parametrize(
    "resave",
    [
        pytest.param(lambda text: "\ufeff" + text, id="BOM"),
        pytest.param(lambda text: text.replace("\n", "\r\n"), id="CRLF"),
        pytest.param(lambda text: text.replace("\n", "\r"), id="CR"),
        pytest.param(lambda text: text.replace("\n", " \t\n\n  "), id="blanks"),
        pytest.param(lambda text: text.replace(", ", ",").rstrip(), id="no spaces"),
        pytest.param(lambda text: text + text, id="repeats"),
    ],
)
def test_a_resaved_file_gives_the_same_cases(resave, tmp_path):
    path = tmp_path / "config.txt"
    path.write_bytes(resave(SAMPLE.read_text().partition("\n")[2]).encode())
    found, wanted = (
        [(line.digest, line.api, line.arguments) for line in read_config(each)]
        for each in (path, SAMPLE)
    )
    assert found == wanted


@pytest.mark.parametrize(
    ("content", "cause"),
    [(f"paddle.mean({X})".encode("utf-16"), "not UTF-8"), (b"\n# only this\n", "no config lines")],
)
def test_a_useless_file_is_an_error(content, cause, tmp_path):
    (tmp_path / "config.txt").write_bytes(content)
    with pytest.raises(FileError, match=cause):
        read_config(tmp_path / "config.txt")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (f"paddle.mean({X}, axis=print('ran'))", "not a plain value"),
        (f"paddle.mean({X}); print('ran')", "does not parse"),
        (f"paddle.mean({X}).mean({X})", "more than one call"),
        (f"paddle.mean({X}, axis='0); print(1')", "not plain integers"),
        ("paddle.mean(Tensor([2],'float32\"); print(\"ran'))", "not checked with"),
        ("import os", "is not a call"),
        (f"paddle.mean({X}", "does not parse"),
        (f"paddle.mean({X}, {'[' * 500})", "does not parse"),
        (f"paddle.mean({X}, 0, axis=1)", "once each"),
        (f"paddle.mean({X}, out=None)", "once each"),
        (f"paddle.mean({X}, axis=2)", "NumPy has no answer"),
        (f"paddle.mean({X}, axis=list[1,-1,])", "NumPy has no answer"),
        (f"paddle.sum({X}, dtype='float64')", "dtype argument"),
        (f"paddle.argmax({X}, axis=list[0,1,])", "does not take"),
        (f"paddle.moveaxis({X}, 0)", "as many axes"),
        ('paddle.mean(Tensor([-1, 3],"float32"))', "not a plain value"),
        ('paddle.mean(Tensor([2147483649, 2],"float32"))', "limits"),
        ('paddle.sum(Tensor([100000],"float16"))', "overflows"),
        ("paddle.mean(3)", "its input"),
    ],
)
def test_any_other_line_is_skipped_with_its_cause(text, cause, capsys):
    (case,) = configured.cases(Target(NUMPY, CPU), [parse_line(text, 7)])
    assert case.skip.startswith("line 7: ")
    assert cause in case.skip
    assert not case.steps
    assert capsys.readouterr().out == ""
