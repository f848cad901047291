"""Keys and certificates that are replaced under a running server, the way the kubelet does it."""

import itertools
import socket
import ssl
import threading

import httpx
import openai
import pytest
import trustme
from cryptography.hazmat.primitives import serialization

from servers import PATIENCE_S, Server, wait_until
from splitserve.errors import StartupError
from splitserve.launch.credentials import open_certificate, open_keys


class MountedSecret:
    def __init__(self, folder, entries):
        self.folder, self._versions, self._entries = folder, itertools.count(), {}
        self.update(entries)
        for name in entries:
            (folder / name).symlink_to(f"..data/{name}")

    def update(self, entries):
        """None removes an entry."""
        self._entries |= entries
        version = self.folder / f"..{next(self._versions)}"
        version.mkdir()
        for name, content in self._entries.items():
            if content is not None:
                (version / name).write_bytes(content)
        (self.folder / "..next").symlink_to(version.name)
        (self.folder / "..next").replace(self.folder / "..data")

    @property
    def tls_flags(self):
        return "--ssl-certfile", self.folder / "tls.crt", "--ssl-keyfile", self.folder / "tls.key"


def issue(authority, **settings):
    leaf = authority.issue_cert("127.0.0.1", "localhost", **settings)
    return {"tls.crt": leaf.cert_chain_pems[0].bytes(), "tls.key": leaf.private_key_pem.bytes()}


def trusting(authority):
    return ssl.create_default_context(cadata=authority.cert_pem.bytes().decode())


def shows(server, authority, entries, host="127.0.0.1"):
    """A client that connects by address names no host in its handshake."""
    with (
        socket.create_connection(("127.0.0.1", server.port), PATIENCE_S) as plain,
        trusting(authority).wrap_socket(plain, server_hostname=host) as connection,
    ):
        return connection.getpeercert(binary_form=True) == ssl.PEM_cert_to_DER_cert(entries["tls.crt"].decode())


def test_a_stream_and_its_clients_outlive_a_new_certificate_and_new_keys(tiny_model, tmp_path, stack, background):
    authority = trustme.CA()
    first, second = issue(authority), issue(authority, key_type=trustme.KeyType.RSA)
    secret = MountedSecret(tmp_path, first | {"keys": b"old\n", "admin": b"root"})
    key_flags = ("--api-key-file", tmp_path / "keys", "--admin-api-key-file", tmp_path / "admin")
    server = stack.enter_context(Server.worker(tiny_model, *secret.tls_flags, *key_flags)).wait_ready()
    http = stack.enter_context(
        httpx.Client(base_url=server.url, verify=trusting(authority), timeout=PATIENCE_S, trust_env=False)
    )

    def status(key, path="/v1/models", body=None):
        headers = {"authorization": f"Bearer {key}", "connection": "close"}
        return http.request("GET" if body is None else "POST", path, json=body, headers=headers).status_code

    assert server.url.startswith("https://")
    assert shows(server, authority, first)
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="old", http_client=http, max_retries=0)
    request = {"model": "m", "messages": [{"role": "user", "content": "Hello"}], "temperature": 0, "max_tokens": 600}
    request["extra_body"] = {"ignore_eos": True}
    undisturbed = client.chat.completions.create(**request).choices[0].message.content
    stream = client.chat.completions.create(**request, stream=True)
    beginning = next(stream).choices[0].delta.content or ""
    assert status("root", "/pause_generation", {"mode": "in_place"}) == 200

    key_in_use, is_done = "old", threading.Event()
    one_request = threading.Lock()

    def keep_calling():
        statuses = set()
        while not is_done.wait(0.02):
            with one_request:
                statuses.add(status(key_in_use))
        return statuses

    calling = background(keep_calling)
    stack.callback(is_done.set)
    secret.update(second | {"keys": b"old\nnew\n", "admin": b"toor"})
    wait_until(lambda: status("new") == 200 and shows(server, authority, second), "the new ones are in use")
    assert shows(server, authority, second, "localhost")
    with one_request:
        key_in_use = "new"
    secret.update({"keys": b"new\n"})
    wait_until(lambda: status("old") == 401, "the old key is refused")
    is_done.set()
    assert calling.result(PATIENCE_S) == {200}

    assert [status(key, "/continue_generation", {}) for key in ("root", "new", "toor")] == [401, 401, 200]
    assert beginning + "".join(chunk.choices[0].delta.content or "" for chunk in stream) == undisturbed
    assert "WARNING" not in server.log


def test_a_router_keeps_its_last_good_certificate_and_keys(tmp_path, stack):
    authority = trustme.CA()
    good, other = issue(authority), issue(authority)
    secret = MountedSecret(tmp_path, good | {"keys": b"sesame"})
    (tmp_path / "service.json").write_text('{"version": 1, "workers": []}')
    flags = ("--service-file", tmp_path / "service.json", "--api-key-file", tmp_path / "keys", *secret.tls_flags)
    router = stack.enter_context(Server.router(*flags))

    def status(headers):
        url = f"{router.url}/workers"
        return httpx.get(url, headers=headers, verify=trusting(authority), timeout=PATIENCE_S).status_code

    assert shows(router, authority, good)
    secret.update({"tls.key": other["tls.key"], "keys": b""})
    router.wait_for_log("does not match the certificate; the last good content stays in use")
    router.wait_for_log("must hold at least one key")
    assert shows(router, authority, good)
    assert [status(each) for each in ({"x-api-key": "sesame"}, {"x-api-key": ""}, {})] == [200, 401, 401]
    with pytest.raises(httpx.TransportError):
        httpx.get(f"http://127.0.0.1:{router.port}/health", timeout=PATIENCE_S)

    secret.update(other)
    wait_until(lambda: shows(router, authority, other), "the mended certificate is in use")
    assert router.log.count("WARNING") == 2


def refresh(credential, times=4):
    for _ in range(times):
        credential.refresh()


@pytest.mark.parametrize("content", [None, b"", b" \n\n", b"new\n\xff\xfe", b"new\x00\x00", "new".encode("utf-16")])
def test_a_bad_key_file_gets_one_warning_and_changes_nothing(tmp_path, caplog, content):
    secret = MountedSecret(tmp_path, {"keys": b"old"})
    keys = open_keys("--api-key", None, str(tmp_path / "keys"))
    secret.update({"keys": content})
    refresh(keys)
    assert keys() == [b"old"]
    assert [record.levelname for record in caplog.records] == ["WARNING"]
    with pytest.raises(StartupError, match="--api-key-file"):
        open_keys("--api-key", None, str(tmp_path / "keys"))


def test_half_of_a_key_that_is_being_written_is_never_a_key(tmp_path):
    path = tmp_path / "keys"
    path.write_bytes(b"old")
    keys = open_keys("--api-key", None, str(path))
    path.write_bytes(b"s")
    keys.refresh()
    assert keys() == [b"old"]
    path.write_bytes("sesame\r\n\r\n other \r\n".encode("utf-8-sig"))
    refresh(keys, 2)
    assert keys() == [b"sesame", b"other"]


def encrypted(key):
    return serialization.load_pem_private_key(key, None).private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.BestAvailableEncryption(b"word")
    )


@pytest.mark.parametrize(
    ("name", "damage", "cause"),
    [
        ("tls.crt", lambda _: None, "cannot read .*tls.crt: No such file"),
        ("tls.crt", lambda _: b"", "holds no PEM certificate"),
        ("tls.crt", lambda content: content[:200], "damaged"),
        ("tls.key", lambda _: None, "cannot read .*tls.key: No such file"),
        ("tls.key", lambda _: b"\n", "holds no PEM private key"),
        ("tls.key", lambda content: content[:100], "damaged"),
        ("tls.key", lambda _: issue(trustme.CA())["tls.key"], "does not match"),
        ("tls.key", lambda _: issue(trustme.CA(), key_type=trustme.KeyType.RSA)["tls.key"], "does not match"),
        ("tls.key", encrypted, "is encrypted"),
    ],
)
def test_a_bad_certificate_stops_a_start_but_not_a_server(tmp_path, caplog, name, damage, cause):
    good = issue(trustme.CA())
    secret = MountedSecret(tmp_path, good)
    paths = str(tmp_path / "tls.crt"), str(tmp_path / "tls.key")
    certificate = open_certificate(*paths)
    context = certificate()
    secret.update({name: damage(good[name])})
    refresh(certificate)
    assert certificate() is context
    assert [record.levelname for record in caplog.records] == ["WARNING"]
    with pytest.raises(StartupError, match=cause):
        open_certificate(*paths)


def test_one_file_may_hold_both_but_a_key_alone_is_refused(tmp_path):
    (tmp_path / "both.pem").write_bytes(b"".join(issue(trustme.CA()).values()))
    assert isinstance(open_certificate(str(tmp_path / "both.pem"), None)(), ssl.SSLContext)
    with pytest.raises(StartupError, match="needs --ssl-certfile"):
        open_certificate(None, str(tmp_path / "both.pem"))
