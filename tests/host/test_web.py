"""Browsers, TLS and proxies."""

import json
import ssl

import httpx
import pytest
import trustme
from websockets.exceptions import InvalidStatus

import fake as fake_backend
from gateways import Server
from helpers import warmcell
from listeners import nginx
from mcp_servers import mcp_client, mcp_server

APP = "https://app.example.com"


def test_by_default_it_is_on_loopback_and_answers_no_other_name_or_site(gateway):
    assert gateway.url.startswith("http://127.0.0.1:")
    for headers, status in (
        ({"Host": "rebound.example.com"}, 403),
        ({"Host": "localhost:1"}, 200),
        ({"Host": "[::1]:1"}, 200),
        ({"Origin": APP}, 403),
        ({"Origin": "null"}, 403),
        ({"Origin": "http://127.0.0.1:1"}, 403),
        ({"Origin": gateway.url}, 200),
    ):
        answer = gateway.http.get("/api/kernels", headers=headers)
        assert (headers, answer.status_code) == (headers, status)
        assert "Access-Control-Allow-Origin" not in answer.headers
    for_a_frame = gateway.http.get("/static/figure.js", headers={"Origin": "null"})
    assert (for_a_frame.status_code, for_a_frame.headers.get("Access-Control-Allow-Origin")) == (200, None)
    with (
        gateway.kernel() as kernel,
        pytest.raises(InvalidStatus, match="403"),
        gateway.channels(kernel, origin=APP),
    ):
        pass


def test_cors_for_a_site_that_is_allowed(serve, tmp_path):
    with (
        serve(tmp_path, "--allowed-origins", f"{APP}/, http://b.test") as gateway,
        gateway.kernel() as kernel,
    ):
        preflight = httpx.options(gateway.url + kernel, headers={"Origin": APP})
        assert (preflight.status_code, preflight.headers["Access-Control-Allow-Methods"]) == (
            204,
            "GET, PATCH, DELETE",
        )
        for path in (kernel, "/api/kernels/none"):
            assert (
                gateway.http.get(path, headers={"Origin": APP}).headers["Access-Control-Allow-Origin"] == APP
            )
        assert gateway.http.get(kernel, headers={"Origin": APP + ".evil.test"}).status_code == 403
        with gateway.channels(kernel, origin=APP) as channels:
            assert channels.printed(channels.execute("print(1)")) == "1\n"


@pytest.fixture
def trust(tmp_path):
    """A client's TLS context, for the certificate in both.pem and its authority in ca.pem."""
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "both.pem")
    return ssl.create_default_context(cafile=tmp_path / "ca.pem")


def test_no_session_ticket_races_a_threaded_clients_first_request(serve, tmp_path, trust):
    with (
        serve(tmp_path, "--tls-cert", tmp_path / "both.pem", verify=trust) as gateway,
        gateway.http.stream("GET", "/healthz") as answer,
    ):
        tls = answer.extensions["network_stream"].get_extra_info("ssl_object")
        assert (tls.version(), tls.session.has_ticket) == ("TLSv1.3", False)


def test_tls(serve, tmp_path, trust):
    with (
        serve(tmp_path, "--tls-cert", tmp_path / "both.pem", verify=trust) as gateway,
        gateway.kernel() as kernel,
    ):
        with gateway.channels(kernel, ssl=trust) as channels:
            assert channels.printed(channels.execute("print(1)")) == "1\n"
        with pytest.raises(httpx.TransportError):
            httpx.get(gateway.url.replace("https", "http") + "/healthz")
        env = {"WARMCELL_URL": gateway.url, "WARMCELL_TOKEN": gateway.token}
        assert "CERTIFICATE_VERIFY_FAILED" in warmcell("list", env=env).stderr
        assert kernel[13:] in warmcell("list", env={**env, "SSL_CERT_FILE": str(tmp_path / "ca.pem")}).stdout
    assert "must name a certificate" in warmcell("serve", "--tls-cert", tmp_path / "ca.pem").stderr


def test_a_base_path_behind_nginx(serve, tmp_path):
    with (
        serve(tmp_path, "--base-path", "warmcell/", "--allowed-hosts", "kernels.example.com") as gateway,
        nginx(tmp_path, gateway.url.removesuffix("/warmcell")) as front,
    ):
        proxied = Server(f"{front}/warmcell", gateway.token)
        assert httpx.get(gateway.url.replace("/warmcell", "/healthz")).status_code == 404
        browser = {"Host": "kernels.example.com", "Origin": "https://kernels.example.com"}
        created = proxied.http.post("/api/kernels", headers=browser)
        assert created.status_code == 201, created.text
        kernel = created.headers["Location"].removeprefix("/warmcell")
        assert created.headers["Location"] == f"/warmcell/api/kernels/{created.json()['id']}"
        logo = proxied.http.get("/api/kernelspecs/warmcell").json()["resources"]["logo-32x32"]
        assert proxied.http.get(front + logo).content.startswith(b"\x89PNG")
        with proxied.channels(kernel, origin=front) as channels:
            assert channels.printed(channels.execute("print(1)")) == "1\n"
        assert proxied.http.put(f"{kernel}/files/a%20b%3F", content=bytes(3 << 20)).status_code == 204
        assert proxied.http.get(f"{kernel}/files/").json()[0]["name"] == "a b?"
        cell = {
            "json": {"code": "print(flush=True)\nwhile True: pass"},
            "headers": {"Accept": "application/x-ndjson"},
        }
        with proxied.http.stream("POST", f"{kernel}/execute", **cell) as stream:
            assert json.loads(next(stream.iter_lines()))["type"] == "stdout"
        proxied.http.delete(kernel)


async def test_mcp_behind_nginx(tmp_path):
    flags = ["--base-path", "/warmcell", "--allowed-hosts", "kernels.example.com", "--token", "sesame"]
    flags += ["--allowed-origins", "https://app.example.com"]
    with (
        mcp_server(*flags, program=fake_backend.WARMCELL) as url,
        nginx(tmp_path, url.removesuffix("/warmcell/mcp")) as front,
    ):
        url, browser = (
            f"{front}/warmcell/mcp",
            {"Host": "kernels.example.com", "Origin": "https://kernels.example.com"},
        )
        async with mcp_client(url, "sesame", browser) as client:
            await client.call_tool("write_file", {"path": "big", "content": "x" * (5 << 20)})
            result = await client.call_tool("run_python", {"code": "len(files['big'])"})
            assert result.content[0].text == str(5 << 20)
        asking = {"Origin": "https://app.example.com", "Access-Control-Request-Method": "POST"}
        assert httpx.options(url, headers=asking).headers["Access-Control-Allow-Origin"] == asking["Origin"]
        for header, status in (
            ({"Host": "other.example.com"}, 421),
            ({"Origin": "https://other.example.com"}, 403),
        ):
            headers = {"Authorization": "Bearer sesame", **browser, **header}
            assert httpx.post(url, json={}, headers=headers).status_code == status
