import hashlib
import shutil
import ssl
import subprocess

import pytest

from download_fixtures import list_files, make_zip, serve_files
from tar_ext.io import download
from tar_ext.io.download import MAX_ATTEMPTS, RawFile, require_files

CONTENT = bytes(range(256)) * 600  # several chunks


@pytest.fixture(params=[None, "member"], ids=["file", "archive"])
def raw_file(request, server):
    member = request.param
    body = CONTENT if member is None else make_zip({member: CONTENT})
    server.files["/source"] = body
    sha256 = hashlib.sha256(body).hexdigest()
    return RawFile("name/raw/file", f"{server.url}/source", member, url_sha256=sha256)


@pytest.mark.parametrize(
    ("failure", "expected_num_requests"),
    [("truncate", MAX_ATTEMPTS), (503, MAX_ATTEMPTS), (404, 1), ("html", 1), ("disabled", 0)],
)
def test_require_files_failure_lists_source_and_writes_nothing(
    server, raw_file, tmp_path, failure, expected_num_requests
):
    # Without a checksum, so that each failure must be detected by itself.
    raw_file = RawFile(raw_file.path, raw_file.url, raw_file.member)
    server.failures = [failure] * MAX_ATTEMPTS
    with pytest.raises(FileNotFoundError, match="Raw files are missing") as error:
        require_files(tmp_path, [raw_file], download=failure != "disabled")
    assert str(tmp_path / raw_file.path) in str(error.value)
    assert raw_file.url in str(error.value)
    assert list_files(tmp_path) == []
    assert len(server.requested_paths) == expected_num_requests

    server.failures = []
    require_files(tmp_path, [raw_file], download=True)
    assert [path.read_bytes() for path in list_files(tmp_path)] == [CONTENT]


def test_require_files_retries_transient_failures(server, raw_file, tmp_path):
    server.failures = ["disconnect", 503, "truncate"]
    require_files(tmp_path, [raw_file], download=True)
    assert len(server.requested_paths) == 4
    assert [path.read_bytes() for path in list_files(tmp_path)] == [CONTENT]


def test_require_files_checksum_mismatch_raises(server, raw_file, tmp_path):
    server.files["/source"] = make_zip({"member": b"other"})
    with pytest.raises(FileNotFoundError, match=f"to have sha256 {raw_file.url_sha256}"):
        require_files(tmp_path, [raw_file], download=True)
    assert list_files(tmp_path) == []


def test_require_files_keyboard_interrupt_writes_nothing(raw_file, tmp_path, monkeypatch):
    def interrupt(progress_bar, num_bytes):
        raise KeyboardInterrupt

    monkeypatch.setattr(download.tqdm, "update", interrupt)  # called after the first write
    with pytest.raises(KeyboardInterrupt):
        require_files(tmp_path, [raw_file], download=True)
    assert list_files(tmp_path) == []


def test_require_files_keeps_existing_files(server, tmp_path):
    server.files["/all.zip"] = make_zip({"a": b"remote", "b": b"remote"})
    (tmp_path / "a").write_bytes(b"local")
    files = [RawFile(name, f"{server.url}/all.zip", member=name) for name in "ab"]
    require_files(tmp_path, files, download=True)
    assert [(tmp_path / name).read_bytes() for name in "ab"] == [b"local", b"remote"]


def test_require_files_verifies_certificate(tmp_path, monkeypatch, require_tool):
    openssl = require_tool(shutil.which("openssl"), "openssl")
    arguments = (
        "req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out cert.pem -days 1 "
        "-subj /CN=127.0.0.1 -addext subjectAltName=IP:127.0.0.1"
    )
    subprocess.run([openssl, *arguments.split()], cwd=tmp_path, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "cert.pem", tmp_path / "key.pem")
    with serve_files(context) as server:
        server.files["/file"] = CONTENT
        files = [RawFile("file", f"{server.url}/file")]
        with pytest.raises(FileNotFoundError, match="CERTIFICATE_VERIFY_FAILED"):
            require_files(tmp_path, files, download=True)
        monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(tmp_path / "cert.pem"))
        require_files(tmp_path, files, download=True)
    assert (tmp_path / "file").read_bytes() == CONTENT
