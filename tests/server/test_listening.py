"""TLS, CORS, a root path, a Unix socket and the keep-alive, on real servers."""

import shutil
import socket
import ssl
import subprocess

import httpx
import pytest

from compiled_lora.cli import main
from compiled_lora.server import connections
from tests.server.conftest import KEY, serving, wait_for

ASK = {"json": {"prompt": "hi", "max_tokens": 3, "ignore_eos": True}}
ASK |= {"headers": {"Authorization": f"Bearer {KEY}"}}
CIPHER = "ECDHE-ECDSA-AES128-GCM-SHA256"
PAGE = "https://page.test"


@pytest.fixture(scope="module")
def pems(tmp_path_factory):
    """Self-signed certificates, as NAME.crt and NAME.key."""
    folder = tmp_path_factory.mktemp("pems")
    for name in ("server", "renewed", "client"):
        command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
        command += f" -subj /CN={name} -addext subjectAltName=IP:127.0.0.1"
        command += f" -out {name}.crt -keyout {name}.key"
        subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    return folder


def trusting(pems, name, presenting="client"):
    context = ssl.create_default_context(cafile=pems / f"{name}.crt")
    if presenting:
        context.load_cert_chain(pems / f"{presenting}.crt", pems / f"{presenting}.key")
    return context


def is_healthy(url, context):
    try:
        return httpx.get(f"{url}/health", verify=context, trust_env=False).is_success
    except (httpx.TransportError, ssl.SSLError):
        return False


@pytest.mark.long
def test_tls(text_model, pems, tmp_path):
    """With KServe's flags, and certificates for clients too."""
    cert, key = (shutil.copy(pems / f"server.{kind}", tmp_path) for kind in ("crt", "key"))
    flags = ["--enable-ssl-refresh", "--ssl-certfile", cert, "--ssl-keyfile", key]
    flags += ["--ssl-ca-certs", pems / "client.crt", "--ssl-cert-reqs", 2, "--ssl-ciphers", CIPHER]
    with serving(text_model, *flags) as server:
        assert server.url.startswith("https://127.0.0.1:")
        idle = httpx.Client(base_url=server.url, verify=trusting(pems, "server"), trust_env=False)
        assert idle.post("/v1/completions", **ASK).json()["usage"]["completion_tokens"] == 3
        for stranger in (None, "renewed"):
            assert not is_healthy(server.url, trusting(pems, "server", presenting=stranger))
        assert not is_healthy(server.url.replace("https", "http"), True)
        for cipher in (CIPHER, "ECDHE-ECDSA-AES256-GCM-SHA384"):
            older = trusting(pems, "server")
            older.maximum_version = ssl.TLSVersion.TLSv1_2
            older.set_ciphers(cipher)
            assert is_healthy(server.url, older) == (cipher == CIPHER)

        shutil.copy(pems / "renewed.crt", cert)
        wait_for(lambda: "the old certificate stays" in "".join(server.log))
        assert is_healthy(server.url, trusting(pems, "server"))
        shutil.copy(pems / "renewed.key", key)
        wait_for(lambda: is_healthy(server.url, trusting(pems, "renewed")))

        # asyncio would wait 30 s for an idle client to answer the end of TLS.
        server.process.terminate()
        assert server.process.wait(connections.STOPPING_STALL_SECONDS + 10) == 0
        idle.close()
    assert "Traceback" not in "".join(server.log)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("nowhere.crt", "cannot read --ssl-certfile 'nowhere.crt': No such file"),
        ("server.crt --ssl-keyfile .", "cannot read --ssl-keyfile '.': Is a directory"),
        ("server.crt", "cannot use --ssl-certfile: .* and its own key"),
        ("server.crt --ssl-keyfile client.key", "KEY_VALUES_MISMATCH"),
        ("server.crt --ssl-keyfile server.key --ssl-ciphers none", "--ssl-ciphers: .*No cipher"),
    ],
)
def test_bad_certificates_are_refused_before_the_model_loads(pems, monkeypatch, flags, message):
    monkeypatch.chdir(pems)
    with pytest.raises(SystemExit, match=f"^error: .*{message}"):
        main(["serve", "./no-model", "--port", "0", "--ssl-certfile", *flags.split()])


def check_cors_and_root_path(client):
    for prefix in ("", "/llm"):
        answer = client.post(f"{prefix}/v1/completions", **ASK)
        assert answer.json()["usage"]["completion_tokens"] == 3
        assert client.get(f"{prefix}/health").status_code == 200
        assert client.get(f"{prefix}/metrics").status_code == 200
    assert client.get("/other/health").status_code == 404

    def preflight(origin=PAGE, method="POST", headers="authorization"):
        asked = {"Access-Control-Request-Method": method, "Access-Control-Request-Headers": headers}
        return client.options("/v1/completions", headers={"Origin": origin, **asked})

    assert preflight().headers["access-control-allow-origin"] == PAGE
    assert preflight().headers["access-control-allow-credentials"] == "true"
    refused = [preflight("https://other.test"), preflight(method="PUT"), preflight(headers="x-a")]
    assert [response.status_code for response in (preflight(), *refused)] == [200, 400, 400, 400]


BEHIND_A_PROXY = ["--root-path", "llm/", "--allowed-origins", f'["{PAGE}"]', "--allow-credentials"]
BEHIND_A_PROXY += ["--allowed-methods", "get", "POST", "--allowed-headers", "Authorization"]


def test_behind_a_proxy(text_model, tmp_path_factory, monkeypatch):
    path = tmp_path_factory.mktemp("uds") / "s"
    with socket.socket(socket.AF_UNIX) as killed:
        killed.bind(str(path))
    monkeypatch.setenv("VLLM_HTTP_TIMEOUT_KEEP_ALIVE", "1")
    with serving(text_model, "--uds", path, *BEHIND_A_PROXY) as server:
        assert server.url == f"unix:{path}"
        with pytest.raises(SystemExit, match=r"cannot listen on .*in use"):
            main(["serve", "./no-model", "--uds", str(path)])
        transport = httpx.HTTPTransport(uds=str(path))
        with httpx.Client(base_url="http://test", transport=transport) as client:
            check_cors_and_root_path(client)

        with socket.socket(socket.AF_UNIX) as idle:
            idle.settimeout(10)
            idle.connect(str(path))
            idle.sendall(b"GET /health HTTP/1.1\r\nHost: test\r\n\r\n")
            assert idle.makefile("rb").read().startswith(b"HTTP/1.1 200")  # ends at the close
    assert not path.exists()


def test_a_file_is_not_replaced_by_the_socket(tmp_path):
    (path := tmp_path / "s").write_text("data")
    with pytest.raises(SystemExit, match="cannot listen on"):
        main(["serve", "./no-model", "--uds", str(path)])
    assert path.read_text() == "data"


@pytest.mark.slow
def test_replicas_have_cors_and_a_root_path(text_model):
    pytest.importorskip("ray")
    with serving(text_model, "--replicas", 1, *BEHIND_A_PROXY) as server:
        check_cors_and_root_path(server.http)
