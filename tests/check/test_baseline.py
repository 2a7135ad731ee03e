"""Which results fail a run, with a baseline and without."""

import json
from pathlib import Path

import pytest

from tensorctl_engine.check.baseline import Key, judge_run, read_baseline
from tensorctl_engine.check.calls.call_list import parse_calls
from tensorctl_engine.check.case import Status
from tensorctl_engine.check.frameworks.numpy import NUMPY
from tensorctl_engine.check.result import Check
from tensorctl_engine.check.selection import Selection
from tensorctl_engine.core.errors import FileError, UsageError
from tensorctl_engine.core.place import CPU

ANCHOR, CASE = Key("numpy", "cpu", "place/a"), Key("numpy", "cpu", "view/b")
CALLS = parse_calls("f(float32[3])")
ROW = {**CASE._asdict(), "status": "pass"}
STATUSES = ["pass", "fail", "crash", "warn", "unsupported", "skipped"]
# A row for what the baseline says, a column for each status now; X where the run must fail.
BLOCKS = {
    None: ".XX...",
    "pass": ".XXXXX",
    "fail": "......",
    "crash": "......",
    "warn": ".XX...",
    "unsupported": ".XX...",
    "skipped": ".XX...",
}
BLOCKS_WHEN_ALL_FAIL = {
    None: ".XXXXX",
    "pass": ".XXXXX",
    "fail": "....XX",
    "crash": "....XX",
    "warn": ".XX.XX",
    "unsupported": ".XXX.X",
    "skipped": ".XXXX.",
}


def check(key, status):
    return Check(key.framework, "2", key.place, key.id, Status(status))


def row_against(was, now, fail_on=()):
    baseline = {ANCHOR: Status.PASS} | ({CASE: Status(was)} if was else {})
    checks = [check(ANCHOR, "pass"), check(CASE, now)]
    return judge_run(checks, Selection().covers, fail_on, baseline).rows[1]


@pytest.mark.parametrize(("fail_on", "table"), [((), BLOCKS), (STATUSES[3:], BLOCKS_WHEN_ALL_FAIL)])
def test_every_change_of_status(fail_on, table):
    found = {
        was: "".join(".X"[row_against(was, now, fail_on).blocks] for now in STATUSES)
        for was in table
    }
    assert found == table


def test_only_a_defect_that_now_passes_is_mended():
    pairs = [(was, now) for was in BLOCKS for now in STATUSES]
    mended = [pair for pair in pairs if row_against(*pair).change == "mended"]
    assert mended == [("fail", "pass"), ("crash", "pass")]


@pytest.mark.parametrize(
    ("gone", "selection", "lost"),
    [
        (CASE, Selection(), True),
        (CASE, Selection(only=["place"]), False),
        (CASE._replace(place="gpu:0"), Selection([NUMPY]), True),
        (CASE._replace(place="gpu:0"), Selection(places=[CPU]), False),
        (CASE._replace(framework="torch"), Selection(), True),
        (CASE._replace(framework="torch"), Selection([NUMPY]), False),
    ],
)
def test_a_pass_that_is_gone_counts_unless_it_was_left_out_on_purpose(gone, selection, lost):
    baseline = {ANCHOR: Status.PASS, gone: Status.PASS}
    gate = judge_run([check(ANCHOR, "pass")], selection.covers, (), baseline)
    assert gate.lost == ([gone] if lost else [])


@pytest.mark.parametrize("baseline", [{}, {CASE._replace(place="gpu:0"): Status.FAIL}])
def test_a_baseline_must_share_a_case(baseline):
    with pytest.raises(UsageError, match="shares no case"):
        judge_run([check(CASE, "pass")], Selection().covers, (), baseline)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_baseline_is_read_as_editors_and_powershell_save_it(encoding, tmp_path):
    row = {**ROW, "framework": "NumPy", "place": "cpu:0"}
    text = "\r\n" + json.dumps({"checks": [row]}, indent=2).replace("\n", "\r\n") + "\r\n\r\n"
    (tmp_path / "b.json").write_bytes(text.encode(encoding))
    assert read_baseline(tmp_path / "b.json") == {CASE: "pass"}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "not JSON"),
        ('{"checks": [', "not JSON"),
        ("[" * 100_000, "not JSON"),
        ("[]", "not a report"),
        ({"ok": False, "error": {}}, "lacks 'checks'"),
        ({"checks": [CASE._asdict()]}, "lacks 'status'"),
        ({"checks": [{**ROW, "status": "passed"}]}, "passed"),
        ({"checks": [{**ROW, "framework": "numpy."}]}, "unknown framework"),
        ({"checks": [{**ROW, "id": None}]}, "not the id"),
        ({"checks": [ROW, {**ROW, "status": "fail"}]}, "two statuses"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_baseline_names_its_cause(content, cause, tmp_path):
    (tmp_path / "b.json").write_text(content if isinstance(content, str) else json.dumps(content))
    with pytest.raises(FileError, match=cause):
        read_baseline(tmp_path / "b.json")


def test_a_report_of_the_first_release_opens_and_excuses_what_it_lists():
    baseline = read_baseline(str(Path(__file__).with_name("baseline_0.1.0.json")))
    now = {
        "place/equal-constructed": "pass",
        "moveaxis/arguments-unchanged": "fail",
        "empty/amax-2x0x4-axis0": "pass",
        "empty/amax-2x0x4-axis1": "fail",  # a warning then
        "reduce/mean-long-float32-all": "fail",  # within the tolerance then
    }
    checks = [check(Key("paddle", "cpu", name), status) for name, status in now.items()]
    gate = judge_run(checks, Selection().covers, (), baseline)
    assert [row.change for row in gate.rows] == [None, "excused", None, "excused", "new"]
    assert not gate.lost


@pytest.mark.parametrize(
    ("selection", "lost"),
    [
        (Selection(), ["view/b"]),
        (
            Selection(shipped_calls=True),
            ["view/b", f"out/f-dense-{CALLS.calls[0].digest}", "out/g-dense-0"],
        ),
        (Selection(calls=CALLS), [f"out/f-dense-{CALLS.calls[0].digest}"]),
    ],
)
def test_a_swept_case_is_lost_only_where_its_call_was_selected(selection, lost):
    names = ["place/a", "view/b", f"out/f-dense-{CALLS.calls[0].digest}", "out/g-dense-0"]
    baseline = {Key("numpy", "cpu", name): Status.PASS for name in names}
    gate = judge_run([check(ANCHOR, "pass")], selection.covers, (), baseline)
    assert [key.id for key in gate.lost] == lost


def test_a_report_of_the_second_release_opens_whole_but_for_a_pass_with_no_backward():
    path = Path(__file__).with_name("baseline_0.2.0.json")
    listed = {row["id"]: row["status"] for row in json.loads(path.read_text())["checks"]}
    opened = {key.id: status for key, status in read_baseline(str(path)).items()}
    (vacuous,) = (name for name in listed if name.startswith("gradient/without_backward-"))
    assert opened == {name: status for name, status in listed.items() if name != vacuous}
