"""A check as JUnit XML. A test case fails there exactly when it fails the run."""

from xml.etree.ElementTree import Element, ElementTree, SubElement, indent

from tensorctl.commands.check.like_failures import grouped
from tensorctl.commands.check.view import LOST, finding
from tensorctl.output.text import printable
from tensorctl_engine.check.baseline import Gate, Row
from tensorctl_engine.check.case import Status
from tensorctl_engine.io.atomic import atomic_write

COUNTERS = {"tests": "testcase", "failures": "failure", "errors": "error", "skipped": "skipped"}


def write_junit(path: str, gate: Gate, command: str) -> None:
    """Write the results of the `command` with this name."""
    root = Element("testsuites", name=f"tensorctl {command}")
    for rows in grouped(gate.rows, _suite_name):
        suite = SubElement(root, "testsuite", name=printable(_suite_name(rows[0])))
        for row in rows:
            _add_row(suite, row)
    if gate.lost:
        suite = SubElement(root, "testsuite", name="baseline")
        for key in gate.lost:
            SubElement(_add_case(suite, *key), "failure", type="regressed", message=LOST)
    for element in (root, *root):
        for counter, tag in COUNTERS.items():
            element.set(counter, str(len(element.findall(f".//{tag}"))))
    indent(root)
    with atomic_write(path) as stream:
        ElementTree(root).write(stream, encoding="utf-8", xml_declaration=True)


def _suite_name(row: Row) -> str:
    return f"{row.check.framework} {row.check.version} on {row.check.place}"


def _add_case(suite: Element, framework: str, place: str, case_id: str) -> Element:
    # XML has no way to write a control character, so `printable` spells them out.
    group = f"{framework}.{place}.{case_id.partition('/')[0]}"
    return SubElement(suite, "testcase", classname=printable(group), name=printable(case_id))


def _add_row(suite: Element, row: Row) -> None:
    check = row.check
    case = _add_case(suite, check.framework, check.place, check.id)
    if check.status == Status.PASS:
        return
    label = f"{check.status}, {row.change}" if row.change else check.status
    message = printable(f"{label}: {finding(check)}")
    if row.blocks:
        tag = "error" if check.status == Status.CRASH else "failure"
        SubElement(case, tag, type=check.status, message=message).text = check.repro
    else:
        SubElement(case, "skipped", message=message)
