"""Tokens, TLS, and what belongs to whom."""

import json
import os
import pickle
import shutil
import signal
import socket
import ssl
import stat
from contextlib import ExitStack, suppress
from pathlib import Path

import grpc
import numpy as np
import pytest

from convserve.client import (
    InvalidArgumentError,
    TensorNotFoundError,
    UnauthenticatedError,
    UnavailableError,
    connect,
    local,
)
from convserve.client.common.credentials import parse_credentials
from convserve.client.transport.tcp_lane import Endpoint
from convserve.core.records import JOIN
from convserve.protos.v1 import convserve_pb2 as pb
from convserve.server.common.config import Config
from convserve.server.common.credentials import check, read_tokens
from convserve.server.common.errors import StartupError
from tests.support.certificates import Authority
from tests.support.faults import health_of
from tests.support.oracle import Case
from tests.support.servers import eventually, run_command
from tests.support.transports import TRANSPORTS, connect_by

CASE = Case((2, 3, 9, 8), (4, 3, 3, 3), policy={"tuning": "off"})
LARGE = Case((4, 3, 300, 200), (4, 3, 1, 1), policy={"tuning": "off"})
FIRST, SECOND, SPARE = "first-secret-0123456789", "second-secret-0123456789", "spare-secret-0123456789"


@pytest.fixture
def tokens(tmp_path):
    (tmp_path / "tokens").write_text(f"first {FIRST}\nsecond {SECOND}\nfirst {SPARE}\n")
    return tmp_path / "tokens"


@pytest.fixture
def authority(tmp_path):
    return Authority(tmp_path / "authority")


def succeeds(call):
    try:
        call()
    except (UnauthenticatedError, UnavailableError, ssl.SSLError):
        return False
    return True


def assert_tensor_is_private(owner, twin, stranger, renew_as_stranger):
    x, w, _ = CASE.operands()
    resident = owner.put(w)
    # The stranger gets handles for these kinds of call.
    with stranger.put(w) as own:
        stranger.fetch(own), stranger.forward(x, own)
    for use in (lambda: stranger.fetch(resident), lambda: stranger.forward(x, resident)):
        with pytest.raises(TensorNotFoundError, match="another identity"):
            use()
    assert renew_as_stranger(resident.id) == [resident.id]
    np.testing.assert_array_equal(twin.fetch(resident), w)


def test_every_call_but_health_needs_a_token_and_none_is_logged(start_server, channel_for, tokens, tmp_path):
    flags = {"log": tmp_path / "log", "log_level": "debug", "log_format": "json"}
    server = start_server(token_file=tokens, credentials={"token": FIRST}, **flags)
    channel, services = channel_for(server), pb.DESCRIPTOR.services_by_name.values()
    paths = [f"/{service.full_name}/{method.name}" for service in services for method in service.methods]
    paths += ["/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo", "/grpc.health.v1.HealthX/Check"]
    wrong = (None, "Bearer", "Bearer ", f"Basic {FIRST}", FIRST, f"Bearer {FIRST[:-1]}", f"Bearer {FIRST}0")
    for path, value in [*((path, None) for path in paths), *((paths[0], value) for value in wrong)]:
        with pytest.raises(grpc.RpcError) as refusal:
            list(channel.stream_stream(path)(iter([b""]), metadata=[("authorization", value)] if value else None))
        assert refusal.value.code() is grpc.StatusCode.UNAUTHENTICATED
    assert server.metric("convserve_request_failures_total", reason="UNAUTHENTICATED") == len(paths) + len(wrong)
    assert health_of(server.address) == "SERVING"
    for shared_memory in (False, True):
        anonymous = connect(server.address, shared_memory=shared_memory)
        with anonymous, pytest.raises(UnauthenticatedError, match="CONVSERVE_TOKEN"):
            CASE.check(anonymous, "forward")
    reports = []
    CASE.check(pickle.loads(pickle.dumps(server.client)), "forward", on_stats=reports.append)
    shown = run_command("info", "--address", server.address, env=os.environ | {"CONVSERVE_TOKEN": f"{SECOND}\n"})
    assert "token:second" in shown.stdout
    page = server.metrics_page()
    server.stop()
    log = (tmp_path / "log").read_text()
    assert "secret" not in log + page + repr(server.client) + repr(server.client._config)
    (line,) = (json.loads(line) for line in log.splitlines() if reports[0].request_id in line)
    assert (line["message"], line["op"], line["identity"]) == ("request served", "forward", "token:first")


def test_tensors_belong_to_a_tokens_name_and_a_token_can_be_withdrawn(start_server, stub_for, connect_to, tokens):
    server = start_server(token_file=tokens, frontends=1)
    stub, as_second = stub_for(server), [("authorization", f"bearer {SECOND}")]

    def renew_and_free(tensor_id):
        stub.Free(pb.FreeRequest(ids=[tensor_id]), metadata=as_second)
        return stub.Renew(pb.RenewRequest(ids=[tensor_id]), metadata=as_second).unknown_ids

    with ExitStack() as opened:
        owner, twin = (opened.enter_context(connect_to(server, token=token)) for token in (FIRST, SPARE))
        strangers = [opened.enter_context(connect_by(each, server.address, token=SECOND)) for each in TRANSPORTS]
        for stranger in strangers:
            assert_tensor_is_private(owner, twin, stranger, renew_and_free)
            for _ in range(4):
                CASE.check(stranger, "forward")
        tokens.write_text(f"first {FIRST}\nthird another-secret-0123456789\n")
        # These have a stream or a lane open, and handles.
        for stranger in strangers:
            eventually(lambda stranger=stranger: not succeeds(lambda: CASE.check(stranger, "forward")))
        with connect(server.address, token="another-secret-0123456789") as third:
            assert third.info().identity == "token:third"
        # Not even a new front end is put off by a file that has been spoilt.
        tokens.write_text("spoilt")
        os.kill(*server.frontend_pids, signal.SIGKILL)
        CASE.check(owner, "forward")


def test_tls_and_a_renewed_certificate(start_server, authority, tmp_path):
    (cert, key), other = authority.issue("server"), Authority(tmp_path / "other")
    server = start_server(tls_cert=cert, tls_key=key, health_listen=0, credentials={"ca_file": authority.cert})
    CASE.check(server.client, "forward")
    assert health_of(server.health_address) == "SERVING"

    def call(**credentials):
        with connect_by("tcp", server.address, **credentials) as client:
            CASE.check(client, "forward")

    for credentials, hint in (({}, "If it uses TLS"), ({"tls": True}, "ca_file trusts it")):
        with pytest.raises(UnavailableError, match=hint):
            call(**credentials)
    assert not succeeds(lambda: call(ca_file=other.cert))
    for new, old in zip(other.issue("server"), (cert, key), strict=True):
        shutil.copy(new, old)
    eventually(lambda: succeeds(lambda: call(ca_file=other.cert)))


def assert_lanes_need_what_grpc_does(client, authority, other):
    stats = []
    for case in (CASE, LARGE):
        for _ in range(3):
            case.check(client, "forward")
        case.check(client, "forward", on_stats=stats.append)
    assert [each.transport for each in stats] == ["tcp", "tcp"]
    offer = client._pool.unary("Attach", pb.AttachRequest(), pb.AttachReply, 9)
    for trusted, issuer, host in (
        (None, None, "127.0.0.1"),
        (authority, None, "127.0.0.1"),
        (authority, other, "127.0.0.1"),
        (other, authority, "127.0.0.1"),
        (authority, authority, "another.name"),
    ):
        files = issuer.issue("intruder") if issuer else (None, None)
        context = parse_credentials(None, None, trusted and trusted.cert, *files).tls_context()
        if context is None:
            with socket.create_connection(("127.0.0.1", offer.tcp.port), 9) as plain, suppress(ConnectionError):
                plain.sendall(offer.tcp.greeting + JOIN.pack(bytes(16), False, len(offer.ticket)) + offer.ticket)
                assert offer.tcp.proof not in plain.recv(4096)
            continue
        with pytest.raises((ssl.SSLError, ConnectionError)):
            Endpoint(host, socket.AF_INET, ("127.0.0.1", offer.tcp.port), offer, context).join(bytes(16), False)


def test_mutual_tls_admits_and_names_clients(start_server, authority, tmp_path):
    cert, key = authority.issue("server")
    server = start_server(tls_cert=cert, tls_key=key, tls_client_ca=authority.cert)

    def client_of(issuer, name, transport="shared"):
        cert_file, key_file = issuer.issue(name)
        return connect_by(transport, server.address, ca_file=authority.cert, cert_file=cert_file, key_file=key_file)

    for refused in (connect(server.address, ca_file=authority.cert), client_of(Authority(tmp_path / "other"), "first")):
        with refused, pytest.raises(UnavailableError, match="cert_file"):
            refused.info()
    with client_of(authority, "first") as owner, client_of(authority, "first", "tcp") as twin:
        assert owner.info().identity == "cert:first"
        assert_lanes_need_what_grpc_does(twin, authority, Authority(tmp_path / "third"))
        for transport in TRANSPORTS:
            with client_of(authority, "second", transport) as stranger:

                def renew(tensor_id, stranger=stranger):
                    request = pb.RenewRequest(ids=[tensor_id])
                    return stranger._router.pool.unary("Renew", request, pb.RenewReply, 9).unknown_ids

                assert_tensor_is_private(owner, twin, stranger, renew)


@pytest.mark.parametrize("host", ["0.0.0.0", "[::]"])
@pytest.mark.slow
def test_listening_beyond_loopback_needs_authentication_or_insecure(start_server, host):
    with pytest.raises(RuntimeError, match=r"--token-file or --tls-client-ca, or pass --insecure"):
        start_server(listen=f"{host}:0")


def test_which_settings_count_as_authentication(authority, tokens, tmp_path):
    (cert, key), (_, other_key) = authority.issue("server"), authority.issue("other")
    tls = {"tls_cert": cert, "tls_key": key}
    for settings in ({"insecure": True}, {"token_file": tokens}, {**tls, "tls_client_ca": authority.cert}):
        check(Config(**settings), is_private=False)
    (tmp_path / "empty").write_text("# none yet\n")
    for settings, cause in (
        (tls, "beyond loopback"),
        ({"tls_cert": cert}, "both --tls-cert and --tls-key"),
        ({"tls_client_ca": cert}, "needs TLS"),
        ({**tls, "tls_key": other_key}, "its own key"),
        ({**tls, "tls_client_ca": tokens}, "holds no certificate"),
        ({"token_file": tmp_path / "empty"}, "holds no token"),
        ({"token_file": Path(FIRST)}, "^--token-file cannot be read: No such file"),
    ):
        with pytest.raises(StartupError, match=cause):
            check(Config(**settings), is_private=False)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_token_files_as_people_save_them(tmp_path, encoding):
    path = tmp_path / "tokens"
    path.write_bytes(f"# clients\r\n\r\n  first\t {FIRST}  # until June\r\nsecond.2 {SECOND}==".encode(encoding))
    names = read_tokens(path)
    assert names == {FIRST: "first", f"{SECOND}==": "second.2"}
    for line in (
        "second short",
        "a.long.name@example.com ",
        "a.long.name@example.com # withdrawn",
        f"two words {SECOND}",
        f"second {SECOND}é",
        f"second {FIRST}",
    ):
        path.write_bytes(f"first {FIRST}\n{line}\n".encode(encoding))
        with pytest.raises(StartupError, match="line 2 of") as refusal:
            read_tokens(path)
        assert "secret" not in str(refusal.value)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"token": f"first {FIRST}"}, "without its name"),
        ({"cert_file": __file__}, "go together"),
        ({"ca_file": "absent"}, "ca_file cannot be read"),
        ({"ca_file": __file__}, "holds no certificate"),
        ({"cert_file": __file__, "key_file": __file__}, "its own unencrypted key"),
        ({"retry_seconds": float("nan")}, "retry_seconds is nan"),
        ({"tokn": FIRST}, "no keyword 'tokn'"),
    ],
)
def test_unusable_credentials_are_refused_at_once(keywords, message):
    with pytest.raises(InvalidArgumentError, match=message) as refusal:
        connect("127.0.0.1:1", **keywords)
    assert "secret" not in str(refusal.value)


def test_socket_and_state_are_private_whatever_the_umask(engine, tmp_path, tokens, monkeypatch):
    monkeypatch.setenv("CONVSERVE_TOKEN_FILE", str(tokens))
    before = os.umask(0)
    try:
        with local(engine=engine, state_dir=tmp_path / "made" / "state") as client:
            CASE.check(client, "forward")
            paths = [Path(client.address.removeprefix("unix:")), tmp_path / "made", *(tmp_path / "made").rglob("*")]
            assert {stat.S_IMODE(path.stat().st_mode) & 0o077 for path in paths} == {0}
            assert len(paths) >= 5
    finally:
        os.umask(before)
