"""A URL's signature, token or password opens its file, and is neither shown nor stored."""

import http.server
import re
import threading

import pytest
import torch
from safetensors.torch import save

from ckpt_service import CheckpointError, Source, load
from ckpt_service.storage.stores import Location
from tests.support import logs
from tests.support.local import Checkpointer
from tests.support.offline import command

SECRET = "d00dfeedSECRET"
FORMS = [
    f"http://HOST/NAME?X-Amz-Credential=me&X-Amz-Signature={SECRET}%2Fx",
    f"http://HOST/NAME?{SECRET}",
    f"http://me:{SECRET}@HOST/NAME",
    f"http://{SECRET}@HOST/NAME",
]


class Files(http.server.BaseHTTPRequestHandler):
    """Serves one file, to those who bring a secret."""

    def do_GET(self):
        data, status = save({"weight": torch.full((1, 1), 7.0)}), 200
        if "expired" in self.path or not (SECRET in self.path or self.headers["Authorization"]):
            data, status = b"no", 403
        elif asked := re.match(r"bytes=(\d+)-(\d+)", self.headers["Range"] or ""):
            data, status = data[int(asked[1]) : int(asked[2]) + 1], 206
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        self.send_header("Content-Type", "application/octet-stream")
        self.end_headers()
        self.wfile.write(data * (self.command == "GET"))

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def host():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Files) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize("form", FORMS)
def test_a_secret_is_in_no_error_result_log_record_head_or_page(tmp_path, host, form):
    url, model = tmp_path / "run", torch.nn.Linear(1, 1, bias=False)
    sound, expired = (form.replace("HOST", host).replace("NAME", name) for name in ("a.safetensors", "expired"))
    with logs.captured() as said:
        with pytest.raises(CheckpointError, match="403") as failed, Checkpointer(url, {"model": model}) as ckpt:
            said.append(repr(ckpt.restore(sound)))
            ckpt.restore(expired)
        with pytest.raises(CheckpointError, match=r"403|without its secrets") as reopened:
            load(url)
    command("report", url, "--html", tmp_path / "page")
    said += [str(failed.value), str(reopened.value), repr(Source(sound)), command("ls", expired, status=1)]
    said += [str(file.read_bytes()) for file in tmp_path.rglob("*") if file.is_file()]
    assert model.weight.item() == 7 and [text for text in said if SECRET in text] == []


@pytest.mark.parametrize(
    "url",
    [
        "https://host/model?download=true",
        "abfs://container@account.net/run",
        "gs://bucket/what?lr=0.1",
        "s3://bucket/a?b=c",
    ],
)
def test_what_is_no_secret_stays(url):
    assert Location.of(url).url == url


@pytest.mark.parametrize("url", [f"s3://bucket/a?X-Amz-Signature={SECRET}", f"https:/host/a?sig={SECRET}"])
def test_a_url_that_is_refused_is_not_repeated_with_its_secret(url):
    with pytest.raises(CheckpointError) as refused:
        Location.of(url)
    assert SECRET not in str(refused.value)
