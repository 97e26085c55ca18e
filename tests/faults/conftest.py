import ssl
import uuid

import pytest

from tests.support.stores import proxy as faults, s3


@pytest.fixture
def proxy(s3_server):
    with faults.serve(s3_server.port) as proxy:
        proxy.url = f"s3://{s3.BUCKET}/{uuid.uuid4().hex}"
        proxy.options = s3_server.options | {"endpoint_url": proxy.endpoint}
        yield proxy


@pytest.fixture
def tls(tmp_path):
    certificate, key = s3.certify(tmp_path)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    return context, certificate
