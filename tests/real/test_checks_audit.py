"""`audit` raises no alarm on healthy models."""

import sys
from pathlib import Path

import pytest

from tests.record.audit.test_audit import audit, defects

pytestmark = pytest.mark.real
pytest.importorskip("transformers")
hub = pytest.importorskip("huggingface_hub")

PROGRAM = Path(__file__).with_name("audited_models.py")


def assert_quiet(folder, *arguments):
    code, report, _ = audit(folder, sys.executable, PROGRAM, *arguments)
    assert (code, defects(report), report["notes"]) == (0, {}, [])
    assert sum(row["status"] == "pass" for row in report["checks"]) > 100


def test_ten_architectures(tmp_path):
    assert_quiet(tmp_path)


def test_a_public_model(tmp_path):
    name, files = "sentence-transformers/all-MiniLM-L6-v2", ["config.json", "model.safetensors"]
    try:
        folders = {Path(hub.hf_hub_download(name, file)).parent for file in files}
    except OSError as error:
        pytest.skip(f"the hub cannot be reached: {error}")
    assert_quiet(tmp_path, folders.pop())
