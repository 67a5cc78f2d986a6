"""`http://` and `https://` URLs, on servers with ranges and without."""

import base64
import json
import logging
import pickle
import subprocess
import sys
import tempfile
from itertools import islice

import pytest

import ringfeed
from helpers.stored_rows import all_said_by, encoded, lines, lines_for, loaded, texts_of
from helpers.web_server import Answer, self_signed, serving
from ringfeed.cli import main
from ringfeed.records.records import plan_of
from ringfeed_readers.io import stores

LINES = lines(12_000)
SIGNATURE, PASSWORD = "f00dfeedc0ffee99", "Tr0ub4dor"
SERVERS = {
    "ranges": {},
    "quiet about its ranges": {"says_ranges": False},
    "no HEAD": {"head": False},
    "no ranges": {"ranges": False, "says_ranges": False},
    "no ranges, no HEAD": {"ranges": False, "says_ranges": False, "head": False},
    "no ranges, no sizes": {"ranges": False, "says_ranges": False, "sized": False},
    "ignores the ranges it offers": {"ranges": False},
}


def signed(web, name, signature=SIGNATURE):
    origin = web.origin.replace("//", f"//me:{PASSWORD}@")
    return f"{origin}/{name}?X-Amz-Expires=60&X-Amz-Signature={signature}"


def require_signature(web, signature=SIGNATURE):
    """As S3 does, for GET alone, and it repeats the request in its refusal."""
    login = "Basic " + base64.b64encode(f"me:{PASSWORD}".encode()).decode()

    def check(request, answer):
        is_signed = request.command == "GET" and request.query.endswith(signature)
        if not is_signed or request.headers["Authorization"] != login:
            return Answer(403, request.path.encode())

    web.intercept = check


@pytest.mark.parametrize("kind", SERVERS)
@pytest.mark.parametrize("name", ["a b.txt", "a.txt.gz", "a.parquet", "a.arrow"])
def test_any_server_gives_the_order_of_a_disk(web, tmp_path, kind, name):
    vars(web).update(SERVERS[kind])
    web.files[name] = encoded(name, lines_for(name))
    (tmp_path / name).write_bytes(web.files[name])
    options = {"shuffle": True, "shuffle_buffer_bytes": 1 << 20}
    got = loaded(ringfeed.read(f"{web.origin}/{name.replace(' ', '%20')}"), **options)
    assert got == loaded(ringfeed.read(tmp_path / name), **options)
    assert sorted(got) == lines_for(name)


@pytest.mark.parametrize("kind", ["no ranges", "no ranges, no sizes"])
def test_without_ranges_all_workers_and_epochs_share_one_download(web, tmp_path, monkeypatch, kind):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    vars(web).update(SERVERS[kind])
    want = []
    for number in range(4):
        want += lines(100, number)
        web.files[f"{number}.txt"] = encoded(".txt", want[-100:])
    records = ringfeed.read(web.origin + "/{0..3}.txt", compression=None)
    with ringfeed.Loader(records, 500, shuffle=True, num_workers=2) as loader:
        assert sorted(texts_of(loader)) == sorted(texts_of(loader)) == want
        assert not list(tmp_path.iterdir())
    assert sorted(entry.path for entry in web.log if entry.method == "GET") == sorted(web.files)


def test_records_outlive_the_process_that_downloaded_them(web):
    vars(web).update(SERVERS["no ranges, no sizes"])
    web.files["a.txt"] = encoded(".txt", LINES[:9])
    script = (
        "import pickle, sys, ringfeed; pickle.dump(ringfeed.read(sys.argv[1]), sys.stdout.buffer)"
    )
    pickled = subprocess.check_output([sys.executable, "-c", script, f"{web.origin}/a.txt"])
    assert loaded(pickle.loads(pickled)) == LINES[:9]


def test_one_parquet_column_takes_about_its_own_bytes(web):
    web.files["a.parquet"] = encoded(".parquet", LINES)
    records = ringfeed.read(f"{web.origin}/a.parquet", columns=["n"])
    web.log.clear()
    assert records.head(len(LINES))["n"].to_pylist() == list(range(len(LINES)))
    assert web.sent < 1.1 * 8 * len(LINES)


@pytest.mark.parametrize("kind", ["ranges", "no ranges", "no ranges, no sizes"])
@pytest.mark.parametrize("fault", [429, 503, "cut"])
def test_every_other_request_may_fail(web, kind, fault):
    vars(web).update(SERVERS[kind])
    web.files |= {"0.gz": encoded(".gz", LINES), "1.gz": b"", "2.gz": encoded(".gz", ["last"])}
    failed = set()

    def fail_once(request, answer):
        asked = request.command, request.name, request.headers["Range"]
        if asked not in failed:
            failed.add(asked)
            return answer._replace(cut=True) if fault == "cut" else Answer(fault)

    web.intercept = fail_once
    records = ringfeed.read(web.origin + "/{0..2}.gz", "lines", on_error="skip")
    assert loaded(records) == [*LINES, "last"]


def test_the_wait_that_a_server_asks_for_is_kept_and_a_refusal_is_not_retried(web, monkeypatch):
    waits = []
    monkeypatch.setattr(stores.time, "sleep", waits.append)
    web.intercept = lambda *_: Answer(429, headers={"Retry-After": "7"})
    with pytest.raises(ringfeed.ReadError, match="HTTP 429"):
        ringfeed.read(f"{web.origin}/a.txt")
    web.intercept = lambda *_: Answer(403)
    with pytest.raises(ringfeed.ReadError, match=r"HTTP 403.*expired"):
        ringfeed.read(f"{web.origin}/a.txt")
    assert waits == [7, 7, 7, 7]


@pytest.mark.parametrize("kind", ["ranges", "no ranges"])
@pytest.mark.parametrize("new", [b"new\n", b"longer\n", None])
def test_a_changed_object_is_an_error(web, kind, new):
    vars(web).update(SERVERS[kind])
    web.files["a.txt"] = b"old\n"
    records = ringfeed.read(f"{web.origin}/a.txt", compression=None, on_error="skip")
    web.files["a.txt"] = new
    with pytest.raises(ringfeed.ReadError, match="has changed"):
        loaded(records)


def test_bytes_of_another_range_are_refused(web):
    data = web.files["a.parquet"] = encoded(".parquet", LINES)

    def from_the_start(request, answer):
        headers = {"Content-Range": f"bytes 0-{len(answer.body) - 1}/{len(data)}"}
        return Answer(206, data[: len(answer.body)], headers) if answer.status == 206 else None

    web.intercept = from_the_start
    with pytest.raises(ringfeed.ReadError, match="didn't give the range"):
        ringfeed.read(f"{web.origin}/a.parquet")


def test_a_fresh_signature_resumes_a_state_and_neither_is_shown(web, caplog):
    caplog.set_level(logging.DEBUG)
    web.files["a.txt.gz"] = encoded(".gz", LINES)
    require_signature(web)
    records = ringfeed.read(signed(web, "a.txt.gz"))
    with ringfeed.Loader(records, 100, shuffle=True, num_workers=1) as loader:
        first = texts_of(islice(loader, 7))
        state = loader.state_dict()
        shown = [records, records._repr_html_(), loader, loader.stats(), plan_of(records)]
        shown = repr(shown) + json.dumps(state) + caplog.text
    assert "a.txt.gz" in shown and SIGNATURE not in shown and PASSWORD not in shown
    require_signature(web, "fresh")
    records = ringfeed.read(signed(web, "a.txt.gz", "fresh"))
    with ringfeed.Loader(records, 100, shuffle=True, num_workers=0) as loader:
        loader.load_state_dict(state)
        assert sorted(first + texts_of(loader)) == LINES


FAILURES = {
    "expired": lambda request, answer: Answer(403, request.path.encode()),
    "gone": lambda request, answer: Answer(404),
    "down": lambda request, answer: Answer(500, request.path.encode()),
    "cut": lambda request, answer: answer._replace(cut=True, status=200, body=b"ab"),
    "loop": lambda request, answer: Answer(302, headers={"Location": request.path}),
    "bad redirect": lambda request, answer: Answer(
        302, headers={"Location": f"x://{request.path}"}
    ),
}


@pytest.mark.parametrize("failure", FAILURES)
@pytest.mark.parametrize("prefix", ["", "fsspec+"])
def test_no_error_shows_a_secret(web, failure, prefix):
    web.files["a.txt"] = b"a\nb\n"
    url = prefix + signed(web, "a.txt")
    records = ringfeed.read(url)
    web.intercept = FAILURES[failure]
    for attempt in (lambda: ringfeed.read(url), lambda: loaded(records)):
        with pytest.raises(ringfeed.ReadError, match=r"127\.0\.0\.1:\d+/a\.txt") as caught:
            attempt()
        said = all_said_by(caught.value)
        assert SIGNATURE not in said and PASSWORD not in said


def test_a_workers_error_shows_no_secret(web, capfd):
    web.files["a.txt"] = b"a\n"
    records = ringfeed.read(signed(web, "a.txt"))
    require_signature(web, "another")
    with pytest.raises(ringfeed.ReadError, match="HTTP 403") as caught:
        loaded(records, num_workers=1)
    said = all_said_by(caught.value) + "".join(capfd.readouterr())
    assert SIGNATURE not in said and PASSWORD not in said


@pytest.mark.parametrize("scheme", ["http", "s3", "unknown"])
def test_a_password_that_breaks_its_uri_is_not_shown(scheme):
    uri = f"{scheme}://me:{PASSWORD}/{PASSWORD}@127.0.0.1/a.txt"
    with pytest.raises(ringfeed.ReadError, match="%2F") as caught:
        ringfeed.read(uri)
    assert PASSWORD not in all_said_by(caught.value)


@pytest.mark.parametrize("password", [f"{PASSWORD}[", f"{PASSWORD}#{PASSWORD}"])
def test_a_password_that_no_uri_can_hold_is_not_shown(password):
    uri = f"http://me:{password}@127.0.0.1/a.txt"
    with pytest.raises(ringfeed.ReadError, match="not a valid URI") as caught:
        ringfeed.read(uri)
    assert PASSWORD not in all_said_by(caught.value)


def test_check_goes_on_past_a_damaged_signed_url(web, capsys):
    web.files |= {"0.parquet": b"damaged" * 9, "1.parquet": encoded(".parquet", LINES[:77])}
    require_signature(web)
    assert main(["check", signed(web, "{0,1}.parquet"), "--workers", "0"]) == 1
    said = "".join(capsys.readouterr())
    assert "77 good rows" in said and "0.parquet" in said and SIGNATURE not in said


def test_a_redirect_is_followed_and_takes_no_password_along(web):
    with serving() as other:
        other.files["b"], logins = b"a\nb\n", set()
        other.intercept = lambda request, _: logins.add(request.headers["Authorization"])
        web.intercept = lambda *_: Answer(302, headers={"Location": f"{other.origin}/b"})
        assert loaded(ringfeed.read(signed(web, "a.txt"))) == ["a", "b"]
    assert logins == {None}


def test_urls_that_differ_only_in_their_query_are_different_files(web, tmp_path):
    web.intercept = lambda _, answer: answer._replace(headers=answer.headers | {"ETag": '"same"'})
    for number in range(2):
        web.files[f"a.parquet?id={number}"] = encoded(".parquet", lines(9, number))
    urls = [f"{web.origin}/a.parquet?id={number}" for number in range(2)]
    assert loaded(ringfeed.read(urls, cache_dir=tmp_path)) == lines(9, 0) + lines(9, 1)


def test_https_checks_the_certificate(tmp_path, monkeypatch):
    certificate = self_signed(tmp_path)
    with serving(certificate) as web:
        web.files["a.txt"] = b"a\nb\n"
        with pytest.raises(ringfeed.ReadError, match="CERTIFICATE_VERIFY_FAILED"):
            ringfeed.read(signed(web, "a.txt"))
        monkeypatch.setenv("SSL_CERT_FILE", certificate[0])
        assert loaded(ringfeed.read(signed(web, "a.txt"))) == ["a", "b"]


def test_the_environments_proxy_is_used(web, monkeypatch):
    with serving() as proxy:
        monkeypatch.setenv("no_proxy", "")
        monkeypatch.setenv("http_proxy", proxy.origin)
        proxy.files["a.txt"] = b"a\n"
        assert loaded(ringfeed.read(f"{web.origin}/a.txt")) == ["a"]
    assert not web.log


def test_a_missing_url_and_a_wildcard_say_what_to_do(web):
    with pytest.raises(ringfeed.ReadError, match=r"/a\.txt: does not exist"):
        ringfeed.read(f"{web.origin}/a.txt")
    with pytest.raises(ringfeed.ReadError, match=r"can't be listed.*braces"):
        ringfeed.read(f"{web.origin}/*.txt")


def test_a_wait_may_be_asked_for_as_a_date(web, monkeypatch):
    waits = []
    monkeypatch.setattr(stores.time, "sleep", waits.append)
    monkeypatch.setattr(stores.time, "time", lambda: 1_000_000_000)
    web.intercept = lambda *_: Answer(503, headers={"Retry-After": "Sun, 09 Sep 2001 01:46:49 GMT"})
    with pytest.raises(ringfeed.ReadError, match="HTTP 503"):
        ringfeed.read(f"{web.origin}/a.txt")
    assert waits == [9, 9, 9, 9]


def test_a_server_may_give_only_the_start_of_each_range(web):
    whole = web.files["a.txt"] = encoded(".txt", LINES[:500])

    def shorten(request, answer):
        if asked := request.headers["Range"]:
            start, last = map(int, asked.removeprefix("bytes=").split("-"))
            body = whole[start : last + 1][:999]
            given = f"bytes {start}-{start + len(body) - 1}/{len(whole)}"
            return Answer(206, body, {"Content-Range": given})

    web.intercept = shorten
    assert loaded(ringfeed.read(f"{web.origin}/a.txt")) == LINES[:500]


def test_a_login_follows_a_redirect_to_its_own_origin(web):
    web.files["a.txt"] = encoded(".txt", LINES[:9])

    def move(request, answer):
        if not request.headers["Authorization"]:
            return Answer(401)
        if request.name == "old.txt":
            return Answer(301, headers={"Location": f"{web.origin}/a.txt"})

    web.intercept = move
    assert loaded(ringfeed.read(web.origin.replace("//", "//me:pw@") + "/old.txt")) == LINES[:9]


@pytest.mark.parametrize("start", ["wJ/", "/", "7/"])
def test_a_secret_with_a_slash_is_never_shown(web, start):
    endpoint = web.origin.removeprefix("http://")
    options = f"region=us-east-1&scheme=http&endpoint_override={endpoint}"
    with pytest.raises(ringfeed.ReadError, match="%2F") as caught:
        ringfeed.read(f"s3://dummy:{start}{PASSWORD}@bucket/a.parquet?{options}")
    assert PASSWORD not in str(caught.value)


def test_key_ids_and_connection_strings_are_hidden_and_still_tell_stores_apart():
    def options(account):
        connection = f"AccountName={account};AccountKey={SIGNATURE}=="
        return {
            "client_kwargs": {"aws_access_key_id": "AKIADUMMY"},
            "connection_string": connection,
        }

    error = OSError(f"AKIADUMMY was refused, and so was {SIGNATURE}==")
    shown = stores.described(error, stores.secrets_in_options(options("a")))
    assert shown == "*** was refused, and so was ***"
    assert stores.identity_of(options("a")) != stores.identity_of(options("b"))
