"""fsspec's filesystems: SFTP, FTP and HTTP on loopback, and archives."""

import os
import shutil
import threading
import time
from contextlib import ExitStack

import fsspec
import pytest
from fsspec.implementations.local import LocalFileSystem
from fsspec.implementations.tar import TarFileSystem
from pyarrow import fs

import ringfeed
from helpers.login_servers import PASSWORD, USER, ftp_server, sftp_server
from helpers.stored_rows import all_said_by, encoded, lines, loaded
from helpers.web_server import Answer
from ringfeed_readers.find.paths import find_files

NAMES = ["0.txt", "1.txt", "2.txt", "more/3.txt"]
LINES = [line for number in range(len(NAMES)) for line in lines(50, number)]
NO_KEYS = {"look_for_keys": False, "allow_agent": False}


@pytest.fixture
def root(tmp_path):
    (tmp_path / "data" / "more").mkdir(parents=True)
    for number, name in enumerate(NAMES):
        (tmp_path / "data" / name).write_bytes(encoded(name, lines(50, number)))
    return tmp_path


@pytest.fixture
def sftp(root):
    with sftp_server(root) as (port, hang_up):
        login = {"username": USER, "password": PASSWORD, **NO_KEYS}
        yield fsspec.filesystem("sftp", host="127.0.0.1", port=port, **login), hang_up


@pytest.fixture
def ftp(root):
    with ftp_server(root) as (port, busy):
        login = {"username": USER, "password": PASSWORD}
        yield fsspec.filesystem("ftp", host="127.0.0.1", port=port, **login), busy


@pytest.fixture
def tar(root):
    return fsspec.filesystem("tar", fo=shutil.make_archive(root / "a", "tar", root, "data")), None


@pytest.mark.parametrize(("protocol", "workers"), [("sftp", 2), ("ftp", 1), ("tar", 0)])
def test_one_connection_or_file_position_gives_the_order_of_a_disk(
    request, root, protocol, workers
):
    records = ringfeed.read("data", filesystem=request.getfixturevalue(protocol)[0])
    got = loaded(records, shuffle=True, num_workers=workers)
    assert got == loaded(ringfeed.read(root / "data"), shuffle=True)
    assert sorted(got) == LINES


class WatchedTar(TarFileSystem):
    """It notes each request that begins during another, and gives other threads time to."""

    def _open(self, *args, **options):
        if self.busy.acquire(blocking=False):
            time.sleep(0.02)
            self.busy.release()
        else:
            self.overlaps += 1
        return super()._open(*args, **options)


@pytest.mark.parametrize("wrapper", [None, "dir", "pyarrow"])
def test_requests_take_turns_unless_threads_are_known_to_be_safe(root, tar, wrapper):
    watched = WatchedTar(str(root / "a.tar"))
    watched.busy, watched.overlaps = threading.Lock(), 0
    names, filesystem = NAMES, watched
    if wrapper == "dir":
        filesystem = fsspec.filesystem("dir", path="data", fs=watched, skip_instance_cache=True)
    elif wrapper == "pyarrow":
        filesystem = fs.SubTreeFileSystem("data", fs.PyFileSystem(fs.FSSpecHandler(watched)))
    else:
        names = "data"
    with ExitStack() as stack:  # each fetches in the background from the moment that it is open
        files = find_files(names, filesystem=filesystem)[1]
        streams = [stack.enter_context(file.open_random([(0, file.size)])) for file in files]
        assert b"".join(stream.read() for stream in streams).decode().splitlines() == LINES
    assert watched.overlaps == 0


@pytest.mark.parametrize("prefix", ["", "fsspec+"])
def test_requests_to_a_web_server_run_side_by_side(web, prefix):
    web.files["a"], together = bytes(4 << 20), threading.Barrier(2, timeout=20)
    [file] = find_files(f"{prefix}{web.origin}/a", "lines")[1]

    def wait_for_another(request, answer):
        if answer.status == 206:
            together.wait()

    web.intercept = wait_for_another
    with file.open_random() as stream:
        assert stream.read(4 << 20) == web.files["a"]


@pytest.mark.parametrize("protocol", ["sftp", "ftp"])
@pytest.mark.parametrize("pattern", ["*.txt", "/*.txt", "{origin}/*.txt"])
def test_a_pattern_may_be_in_the_top_folder(request, root, protocol, pattern):
    (root / "top.txt").write_text("a\n")
    pattern = pattern.format(origin=f"{protocol}://127.0.0.1")
    records = ringfeed.read(pattern, filesystem=request.getfixturevalue(protocol)[0])
    assert loaded(records) == ["a"]


def test_a_broken_connection_is_made_again(sftp):
    filesystem, hang_up = sftp
    records = ringfeed.read("data", filesystem=filesystem)
    hang_up()
    assert loaded(records) == LINES


def test_the_users_own_connection_is_left_alone(ftp):
    filesystem, _ = ftp
    commands, send = [], filesystem.ftp.putcmd
    filesystem.ftp.putcmd = lambda command: commands.append(command) or send(command)
    assert loaded(ringfeed.read("data/0.txt", filesystem=filesystem)) == LINES[:50]
    assert not commands


def test_ftp_tells_a_change_by_its_time(root, ftp):
    records = ringfeed.read("data/0.txt", filesystem=ftp[0])
    os.utime(root / "data" / "0.txt", (1e9, 1e9))
    with pytest.raises(ringfeed.ReadError, match="has changed"):
        loaded(records)


def test_a_folder_that_ftp_fails_to_list_is_not_empty(ftp):
    filesystem, busy = ftp
    busy.append("more")
    assert loaded(ringfeed.read("data", filesystem=filesystem)) == LINES
    assert not busy


def test_a_uris_password_is_not_shown(ftp):
    filesystem, _ = ftp
    origin = f"ftp://{USER}:{PASSWORD}@127.0.0.1:{filesystem.port}"
    for prefix, options in [("fsspec+", {}), ("", {"filesystem": filesystem})]:
        records = ringfeed.read(f"{prefix}{origin}/data/*.txt", **options)
        assert records.count() == 150 and PASSWORD not in repr(records)
        with pytest.raises(ringfeed.ReadError, match=r"no\.txt: does not exist") as caught:
            ringfeed.read(f"{prefix}{origin}/no.txt", **options)
        assert PASSWORD not in all_said_by(caught.value)


def test_a_listing_that_fails_is_retried_and_never_taken_for_empty(root):
    failures = []

    class Flaky(LocalFileSystem):
        def ls(self, path, **options):
            if path.endswith("more") and failures:
                raise failures.pop()
            return super().ls(path, **options)

    failures += [ConnectionResetError()] * 2
    assert loaded(ringfeed.read(root / "data", filesystem=Flaky())) == LINES
    failures += [ConnectionResetError("reset")] * 9
    with pytest.raises(ringfeed.ReadError, match="more: the store fails: reset"):
        ringfeed.read(root / "data", filesystem=Flaky())


@pytest.mark.parametrize("status", [429, 503])
def test_a_busy_server_has_not_lost_its_files(web, status):
    web.files |= {f"{number}.txt": f"{number}\n".encode() for number in range(10)}
    refusals = []
    web.intercept = lambda *_: Answer(refusals.pop()) if refusals else None
    refusals += [status] * 2  # fsspec tries HEAD, and then GET
    records = ringfeed.read(f"fsspec+{web.origin}/{{0..9}}.txt", on_error="skip")
    refusals += [status] * 3
    assert loaded(records) == list("0123456789")
    refusals += [status] * 99
    with pytest.raises(ringfeed.ReadError, match=f"the store fails: {status}"):
        ringfeed.read(f"fsspec+{web.origin}/0.txt")


def test_an_http_filesystem_sends_its_headers_and_hides_a_query(web):
    web.files["a.txt?key=open-sesame"] = b"a\n"
    web.intercept = lambda request, _: None if request.headers["X-Team"] else Answer(401)
    filesystem = fsspec.filesystem("http", headers={"X-Team": "7"})
    records = ringfeed.read(f"{web.origin}/a.txt?key=open-sesame", filesystem=filesystem)
    assert loaded(records) == ["a"] and "sesame" not in repr(records)
