"""URLs, against servers of our own on the loopback."""

import asyncio
import base64
import json
import os
import shutil
import subprocess
import sys
import threading
import time
import traceback
from concurrent.futures import Future
from email.utils import formatdate

import numpy as np
import pytest
from safetensors.numpy import save_file

from tensorctl_engine.core.errors import FileError, UsageError
from tensorctl_engine.formats import Undecodable, files_behind, open_checkpoint, open_one
from tensorctl_engine.io import stores
from tensorctl_engine.io.atomic import atomic_write
from tensorctl_engine.io.remote import pieces, replies, retries
from tensorctl_engine.io.remote.file import HEAD_BYTES
from tensorctl_engine.runtime import parallel
from tensorctl_engine.runtime.schedule import run_jobs
from tests.formats.samples import FIXTURES, TRUTH, values
from tests.io.loopback import S3_SECRET, use_hub, use_s3
from tests.io.server import serving

SECRET = "s3cr3t-value"
WEIGHT = np.random.default_rng(0).random((300, 400), np.float32)
COMMIT, LATER_COMMIT = "a" * 40, "b" * 40


@pytest.fixture(autouse=True)
def quick_and_direct(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("NETRC", os.devnull)
    monkeypatch.delenv("TENSORCTL_STALL_SECONDS", raising=False)
    monkeypatch.setattr(retries, "FIRST_WAIT_SECONDS", 0)


@pytest.fixture
def server(tmp_path):
    with serving(tmp_path) as running:
        yield running


@pytest.fixture
def other_server(tmp_path):
    with serving(tmp_path) as running:
        yield running


@pytest.fixture
def folder(tmp_path):
    """It is a folder of the server, the hub's only commit, and a bucket."""
    (tmp_path / COMMIT).mkdir()
    save_file({"w": WEIGHT}, tmp_path / COMMIT / "model.safetensors")
    return tmp_path / COMMIT


@pytest.fixture
def hub(server, folder, monkeypatch):
    server.revisions = {"main": COMMIT}
    use_hub(monkeypatch, server.url, SECRET)
    return "hf://org/name"


@pytest.fixture
def web(server, folder):
    return f"{server.url}/{COMMIT}"


@pytest.fixture
def s3(server, folder, monkeypatch):
    pytest.importorskip("s3fs")
    use_s3(monkeypatch, server.url)
    return f"s3://{COMMIT}"


@pytest.fixture(params=["web", "hub", pytest.param("s3", marks=pytest.mark.real)])
def root(request):
    """The URL of `folder`."""
    return request.getfixturevalue(request.param)


def weight_at(root):
    return open_one(f"{root}/model.safetensors::w").tensor.numpy()


def on_weights(answer, times=None, *, after_head=False):
    """A fault for the first `times` requests for model.safetensors."""
    seen = []

    def fault(handler):
        is_head = handler.headers.get("Range", "").startswith("bytes=0-")
        if not handler.name.endswith("model.safetensors") or (after_head and is_head):
            return False
        seen.append(handler)
        return (times is None or len(seen) <= times) and answer(handler)

    return fault


def described(reference):
    """All that opening it gives, but for paths."""
    found = open_checkpoint(reference)
    tensors = {
        saved.name: saved.content
        if isinstance(saved.content, Undecodable)
        else (saved.tensor.dtype, saved.tensor.shape, saved.tensor.numpy().tobytes())
        for saved in found.tensors
    }
    unread = [(one.name, one.set_aside) for one in found.unread]
    side_files = {name: file.read_whole() for name, file in found.side_files.items()}
    return tensors, repr(found.metadata), unread, side_files


@pytest.fixture(scope="module")
def fixtures_url():
    with serving(FIXTURES) as running:
        yield running.url


@pytest.mark.parametrize("name", TRUTH)
def test_every_format_reads_as_it_does_locally(fixtures_url, name):
    if name.endswith((".h5", ".hdf5", ".keras")):
        pytest.importorskip("h5py")
    assert described(f"{fixtures_url}/{name}") == described(str(FIXTURES / name))


def test_a_folder_reads_as_it_does_locally(root, folder):
    (folder / "model.safetensors").unlink()
    homes = {"a": "model-1-of-2.safetensors", "b": "model-2-of-2.safetensors"}
    for name, shard in homes.items():
        save_file({name: WEIGHT[:3] + ord(name)}, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    (folder / "config.json").write_text('{"model_type": "bert"}')
    (folder / "sub dir").mkdir()
    np.save(folder / "sub dir" / "ü #1?%41.npy", WEIGHT[0])
    for name in ("pytorch_model.bin", "net.engine", "done"):
        (folder / name).touch()
    here = described(str(folder))
    assert (len(here[0]), here[2]) == (3, [("net.engine", False), ("pytorch_model.bin", True)])
    assert described(root) == described(f"{root}/") == here
    assert list(values(f"{root}/model.safetensors.index.json")) == ["a", "b"]
    assert (open_one(f"{root}::b").tensor.numpy() == WEIGHT[:3] + ord("b")).all()
    beside = open_checkpoint(f"{root}/{homes['a']}").beside
    assert (beside["config.json"].size, beside.get("tokenizer.json")) == (22, None)
    (folder / homes["b"]).unlink()
    for reference in (root, f"{root}/model.safetensors.index.json"):
        with pytest.raises(FileError, match=r"model-2-of-2\.safetensors is missing"):
            open_checkpoint(reference)


@pytest.mark.parametrize("count", [1, 3000])
def test_a_safetensors_header_takes_few_requests(web, server, folder, count):
    save_file({f"w{n}": WEIGHT[n % 9] for n in range(count)}, folder / "model.safetensors")
    assert len(open_checkpoint(f"{web}/model.safetensors").tensors) == count
    assert len(server.requests) == (1 if count == 1 else 2)


def test_shards_are_opened_side_by_side(root, server, folder):
    for number in range(1, 5):
        save_file({f"w{number}": WEIGHT[0]}, folder / f"part-{number}-of-4.safetensors")
    all_here = threading.Barrier(4, timeout=30)
    server.fault = lambda handler: "part-" in handler.name and all_here.wait() < 0
    assert len(open_checkpoint(root).tensors) == 5
    assert not all_here.broken


@pytest.mark.parametrize("jobs", ["1", "2"])
def test_a_pass_fetches_each_byte_once_in_bounded_memory(web, server, folder, monkeypatch, jobs):
    monkeypatch.setenv("TENSORCTL_JOBS", jobs)
    lengths = [10 << 20, *[1 << 20] * 50, *[1000] * 200]
    tensors = {f"{n * 37 % 251}": np.full(length, n, np.uint8) for n, length in enumerate(lengths)}
    save_file(tensors, path := folder / "model.safetensors")
    found = open_checkpoint(f"{web}/model.safetensors").tensors
    held = []

    def check(at):
        held.append(pieces.BUDGET._unread_bytes + pieces.BUDGET._read_bytes)
        return np.array_equal(found[at].tensor.numpy(), tensors[found[at].name])

    assert all(run_jobs(check, [[saved.tensor] for saved in found], "test"))
    assert sum(server.sent) < 1.02 * path.stat().st_size
    assert len(server.requests) < 150
    assert max(held) < 0.9 * path.stat().st_size


def test_what_came_with_a_header_waits_for_its_tensors_turn(web, server, folder):
    (folder / "data").write_bytes(bytes(40 << 20))
    source, last = stores.open_location(f"{web}/data"), 39 << 20
    source.read_runs([last, last + (1 << 19)], 8, memoryview(bytearray(16)))
    source.prefetch(0, source.size)
    for start in range(0, source.size, 1 << 20):
        source.read(start, 1 << 20)
    assert sum(server.sent) == source.size


def test_small_tensors_are_fetched_side_by_side_in_a_second_pass_too(web, server, folder):
    (folder / "data").write_bytes(bytes(30 << 20))
    source, starts = stores.open_location(f"{web}/data"), range(1 << 20, 2 << 20, 1 << 14)
    for start in starts:
        source.mark_tensor(start, start + 100)
    for _ in range(2):
        server.requests.clear()
        assert all(source.read(start, 100) == bytes(100) for start in starts)
        assert 0 < len(server.requests) < 5
        source.read(2 << 20, 28 << 20)  # which leaves no room for them


def test_reads_in_any_order_give_the_files_bytes(web, folder, monkeypatch):
    for name, value in {"WANTED": 2, "NEAR": 3, "KEPT": 3, "TOTAL": 4}.items():
        monkeypatch.setattr(pieces, f"_{name}_BYTES", value << 17)
    rng = np.random.default_rng(1)
    (folder / "data").write_bytes(data := rng.bytes(6 << 20))
    source = stores.open_location(f"{web}/data")
    edges = np.sort(rng.integers(0, len(data), 40)).tolist()
    for start, stop in zip(edges[::2], edges[1::2], strict=True):
        source.mark_tensor(start, stop)

    def read(seed):
        rng = np.random.default_rng(seed)
        length = int(2 ** rng.uniform(0, 22.3))
        offsets = rng.integers(0, len(data) - length, 1 if length > 9999 else 7).tolist()
        source.prefetch(offsets[0] + seed, offsets[0] + seed % 3 * length)
        source.read_runs(offsets, length, memoryview(target := bytearray(length * len(offsets))))
        return target == b"".join(data[offset : offset + length] for offset in offsets)

    assert all(parallel.imap(read, range(80)))
    assert b"".join(source.chunks()) == data


def test_a_file_that_changes_is_an_error(web, s3, folder):
    path = folder / "model.safetensors"
    for change in (lambda: os.utime(path, (1, 1)), lambda: os.truncate(path, 9), path.unlink):
        save_file({"w": WEIGHT}, path)
        tensors = [open_one(f"{root}/model.safetensors").tensor for root in (web, s3)]
        change()
        for tensor in tensors:
            with pytest.raises(FileError, match="changed while it was being read"):
                tensor.numpy()


def test_each_opening_sees_the_store_anew(root, folder):
    weight_at(root)
    save_file({"w": WEIGHT + 1}, folder / "model.safetensors")
    assert (weight_at(root) == WEIGHT + 1).all()


def test_the_hub_is_pinned_to_a_commit(hub, server, folder):
    later = shutil.copytree(folder, folder.with_name(LATER_COMMIT))
    save_file({"w": WEIGHT + 1}, later / "model.safetensors")
    tensor = open_one(hub).tensor
    server.revisions = {"main": LATER_COMMIT, "refs/pr/1": COMMIT, "v/1": COMMIT}
    assert (tensor.numpy() == WEIGHT).all()
    assert (weight_at(hub) == WEIGHT + 1).all()
    for revision in (COMMIT, "refs/pr/1", "v%2F1"):
        assert (weight_at(f"{hub}@{revision}") == WEIGHT).all()
    with pytest.raises(FileError, match="RevisionNotFound"):
        weight_at(f"{hub}@v2")
    with pytest.raises(FileError, match=r"RepoNotFound.*HF_TOKEN"):
        weight_at("hf://org/other")


def hang_up(handler):
    handler.close_connection = True
    return True


def send_weights(**options):
    path = f"{COMMIT}/model.safetensors"
    return lambda handler: handler.send_file(handler.server.folder / path, **options)


PASSING_FAULTS = {
    "HTTP 500": lambda handler: handler.answer(500),
    "HTTP 429": lambda handler: handler.answer(429, Retry_After="soon"),
    "broke off|no connection": hang_up,
    "broke off|not as long": send_weights(stop_after=1000),
}


@pytest.mark.parametrize("cause", PASSING_FAULTS)
def test_what_is_worth_retrying_is_retried_a_few_times(root, server, cause):
    server.fault = on_weights(PASSING_FAULTS[cause], retries.MAX_ATTEMPTS - 1, after_head=True)
    assert (weight_at(root) == WEIGHT).all()
    server.fault = on_weights(PASSING_FAULTS[cause])
    with pytest.raises(FileError, match=rf"({cause}).*gave up after 5 tries"):
        weight_at(root)


@pytest.mark.parametrize("as_date", [False, True])
def test_retry_after_is_honoured(root, server, monkeypatch, as_date):
    def busy_for(seconds):
        wait = formatdate(time.time() + seconds, usegmt=True) if as_date else seconds
        return lambda handler: handler.answer(503, Retry_After=wait)

    waits, sleep = [], asyncio.sleep
    monkeypatch.setattr(asyncio, "sleep", lambda seconds: waits.append(seconds) or sleep(0))
    server.fault = on_weights(busy_for(100), 1)
    assert (weight_at(root) == WEIGHT).all()
    assert 50 < max(waits) <= 100
    server.fault = on_weights(busy_for(5000))
    with pytest.raises(FileError, match="asks to wait"):
        weight_at(root)


@pytest.mark.parametrize("status", [401, 403, 404])
def test_a_refusal_is_not_retried(root, server, status):
    server.fault = on_weights(lambda handler: handler.answer(status))
    with pytest.raises(FileError, match="there" if status == 404 else f"refused .HTTP {status}"):
        weight_at(root)
    assert sum(request.path.endswith(".safetensors") for request in server.requests) == 1


@pytest.mark.parametrize("in_body", [False, True])
def test_a_stall_ends(root, server, monkeypatch, in_body):
    def stall(handler):
        if in_body:
            send_weights(stop_after=1000)(handler)
        return server.closing.wait()

    tensor = open_one(f"{root}/model.safetensors").tensor
    monkeypatch.setattr(stores.store_of(f"{root}/model.safetensors"), "_stall", 0.05)
    server.fault = stall
    with pytest.raises(FileError, match="stalled"):
        tensor.numpy()


def test_waiting_for_room_is_no_stall():
    room, attempts = Future(), []

    async def request(pace):
        attempts.append(asyncio.get_running_loop().call_later(0.05, room.set_result, None))
        await pace.wait_for_room()
        return room.done()

    assert asyncio.run(retries.with_retries(request, "file", 0.01, "", room))
    assert len(attempts) == 1


def test_the_hubs_listing_is_retried_and_may_stall(hub, server, monkeypatch):
    server.fault = lambda handler: len(server.requests) == 1 and handler.answer(502)
    assert (weight_at(hub) == WEIGHT).all()
    monkeypatch.setenv("TENSORCTL_STALL_SECONDS", "0.05")
    server.fault = lambda handler: server.closing.wait() and handler.answer(400)
    with pytest.raises(FileError, match="stalled"):
        weight_at(hub)


def test_a_server_that_caps_or_ignores_ranges(root, server, monkeypatch):
    for options in ({"most": 50_000}, {"ranges": False}):
        server.fault = on_weights(send_weights(**options))
        assert (weight_at(root) == WEIGHT).all()
    monkeypatch.setattr(replies, "MAX_WHOLE_BYTES", HEAD_BYTES)
    with pytest.raises(FileError, match="ignores ranges"):
        weight_at(root)


@pytest.mark.parametrize(
    ("headers", "cause"),
    [
        ({"Content_Range": "bytes 0-99/999999"}, "another range"),
        ({"Content_Range": "nonsense"}, "another range"),
        ({"Content_Encoding": "gzip"}, "compressed"),
    ],
)
def test_other_bytes_than_were_asked_for_are_refused(root, server, headers, cause):
    server.fault = on_weights(send_weights(**headers), after_head=True)
    with pytest.raises(FileError, match=cause):
        weight_at(root)


def test_a_folder_needs_a_page_of_its_files(web, server):
    server.fault = lambda handler: handler.name.endswith("/") and handler.answer(403)
    with pytest.raises(FileError, match=r"cannot be listed.*name a file or an index"):
        open_checkpoint(f"{web}/")


def test_a_page_leads_nowhere_outside_its_folder(web, server, other_server, folder):
    np.save(folder.parent / "outside.npy", 1)
    links = [f"{other_server.url}/{COMMIT}/far.npy", "../outside.npy", "%2e%2e%2foutside.npy"]
    page = "".join(f'<a href="{link}">' for link in [*links, "model.safetensors"]).encode()
    server.fault = lambda h: h.name.endswith("/") and h.answer(200, page, Content_Type="text/html")
    assert (list(values(f"{web}/")), other_server.requests) == (["w"], [])


def test_an_index_leads_to_no_local_file_and_no_other_host(root, server, other_server, folder):
    save_file({"w": WEIGHT}, outside := folder.parent / "outside.safetensors")
    elsewhere = f"{other_server.url}/outside.safetensors"
    for shard in (
        *(str(outside), outside.as_uri(), elsewhere, elsewhere.removeprefix("http:")),
        *("../outside.safetensors", "%2e%2e/outside.safetensors", f"x::{outside.as_uri()}"),
    ):
        (folder / "index.json").write_text(json.dumps({"weight_map": {"w": shard}}))
        with pytest.raises(FileError, match=r"outside its folder|is missing"):
            open_checkpoint(f"{root}/index.json")
    assert other_server.requests == []
    assert "/outside.safetensors" not in [request.path for request in server.requests]


def test_a_local_index_leads_to_no_host(web, server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    weight_at(web)
    server.requests.clear()
    (tmp_path / "i.json").write_text(json.dumps({"weight_map": {"w": f"{web}/model.safetensors"}}))
    with pytest.raises(FileError, match="is missing"):
        open_checkpoint("i.json")
    assert server.requests == []


@pytest.mark.parametrize("store", ["hub", "web"])
def test_credentials_do_not_follow_a_redirect(request, store, server, other_server):
    root = request.getfixturevalue(store).replace("http://", f"http://me:{SECRET}@")
    signed = f"{other_server.url}/{COMMIT}/model.safetensors?signature=a%2Fb"
    server.fault = on_weights(lambda handler: handler.answer(302, Location=signed))
    # The first signature expires after one use.
    other_server.fault = lambda handler: len(other_server.requests) == 2 and handler.answer(403)
    assert (weight_at(root) == WEIGHT).all()
    login = base64.b64encode(f"me:{SECRET}".encode()).decode()
    sent = {
        asked.headers.get("Authorization") for asked in server.requests if "Range" in asked.headers
    }
    assert sent == {f"Bearer {SECRET}" if store == "hub" else f"Basic {login}"}
    assert {asked.query for asked in other_server.requests} == {"signature=a%2Fb"}
    assert not any("Authorization" in asked.headers for asked in other_server.requests)


def test_a_redirect_to_a_local_file_or_without_end(web, server, folder):
    for target, cause in (
        ((folder / "model.safetensors").as_uri(), "to file:"),
        ("", "without end"),
    ):
        server.fault = lambda handler, to=target: handler.answer(302, Location=to or handler.path)
        with pytest.raises(FileError, match=cause):
            weight_at(web)


def test_only_a_hosts_own_entry_in_netrc_is_sent(web, server, tmp_path, monkeypatch):
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    for entry, sent in (("default", None), ("machine 127.0.0.1", "Basic YTpi")):
        (tmp_path / "netrc").write_text(f"{entry} login a password b")
        weight_at(web)
        assert server.requests[-1].headers.get("Authorization") == sent


@pytest.mark.parametrize("fault", [hang_up, lambda h: h.answer(403, h.path.encode()), None])
def test_no_secret_is_shown(web, server, fault):
    url = web.replace("//", f"//me:{SECRET}@") + f"/model.safetensors?sig={SECRET}"
    saved = open_one(f"{url}::w")
    assert (saved.file, server.requests[0].query) == (f"{web}/model.safetensors", f"sig={SECRET}")
    server.fault = fault or server.fault
    with pytest.raises((FileError, UsageError)) as caught:
        open_one(f"{url}::absent")
    assert SECRET not in "".join(traceback.format_exception(caught.value))


def test_what_s3_says_of_a_signature_is_not_shown(s3, server):
    body = f"<Error><Code>SignatureDoesNotMatch</Code><Message>{S3_SECRET}</Message></Error>"
    server.fault = lambda handler: handler.answer(403, body.encode())
    with pytest.raises(FileError, match="SignatureDoesNotMatch") as caught:
        weight_at(s3)
    assert S3_SECRET not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("https://me:p@ss@host/a.pt?sig=1&b=2::fc.w", "https://host/a.pt::fc.w"),
        ("got 'http://host/a?sig=a:b.c', twice", "got 'http://host/a', twice"),
        ("hf://org/name@v1/a?.pt and what?", "hf://org/name@v1/a?.pt and what?"),
    ],
)
def test_secrets_are_taken_out_of_text(text, shown):
    assert stores.without_secrets(text) == shown


@pytest.mark.parametrize("url", ["gs://bucket/a", "hf://gpt2", "https:///a", "http://a:b/c"])
def test_a_url_that_names_nothing(url):
    with pytest.raises(UsageError, match="://"):
        open_checkpoint(url)


def test_s3_without_its_extra(monkeypatch):
    monkeypatch.delitem(sys.modules, "tensorctl_engine.io.remote.s3", raising=False)
    monkeypatch.setitem(sys.modules, "s3fs", None)
    with pytest.raises(UsageError, match=r"tensorctl\[s3\]"):
        open_checkpoint("s3://bucket/a")


def test_output_stays_local(web, server):
    with pytest.raises(UsageError, match="stays on this machine"), atomic_write(f"{web}/a.npy"):
        pass
    assert (files_behind(web), server.requests) == ([], [])


def test_only_a_url_imports_the_clients_and_then_nothing_forks(web, folder):
    """It also ends with requests under way, and must do so quietly."""
    with (folder.parent / "large").open("wb") as large:
        large.truncate(200 << 20)
    script = f"""
import sys
from tensorctl_engine.formats import open_checkpoint
from tensorctl_engine.io.stores import open_location
from tensorctl_engine.runtime import parallel
parallel.owns_process.set(True)
open_checkpoint({str(folder)!r})
assert not {{"fsspec", "aiohttp", "huggingface_hub", "asyncio"}} & set(sys.modules)
source = open_location({web.replace(COMMIT, "large")!r})
source.prefetch(0, source.size)
source.read(1 << 20, 1)
assert not parallel.can_fork()
"""
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, env=environment)
    assert (done.returncode, done.stderr) == (0, b"")


def test_commands_tell_signed_urls_apart_and_show_neither(cli, web, server, folder):
    save_file({"w": WEIGHT + 1}, folder.parent / "other")
    server.fault = lambda h: h.query.endswith("2") and h.send_file(folder.parent / "other")
    first, second = (f"{web}/model.safetensors?sig={SECRET}{number}" for number in (1, 2))
    for code, *words in (
        (0, "diff", first, folder),
        (1, "diff", first, second),
        (1, "match", first, second),
        (0, "inspect", first, second),
        (0, "reduce", f"{first}::w"),
        (2, "diff", first, second, second),
    ):
        for form in ([], ["--json"]):
            found = cli(*words, *form)
            assert (found.code, SECRET in found.out + found.err) == (code, False), words


def test_check_reads_a_baseline_and_a_config_but_runs_no_calls(cli, web, server, folder):
    check = ("check", "numpy", "--only", "cases/*")
    (folder / "config.txt").write_text('paddle.mean(Tensor([3, 5],"float32"), axis=0, )')
    (folder / "before.json").write_text(cli(*check, "--cases", f"{web}/config.txt", "--json").out)
    gated = (*check, "--cases", str(folder / "config.txt"), "--baseline")
    assert "0 regressed" in cli(*gated, f"{web}/before.json").out
    refused = cli(*gated, f"{web}/config.txt?signature={SECRET}")
    assert (refused.code, "is not JSON" in refused.err, SECRET in refused.err) == (2, True, False)
    server.requests.clear()
    assert "is code" in cli("check", "numpy", "--calls", f"{web}/config.txt").err
    assert not server.requests
