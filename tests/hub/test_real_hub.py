"""deploy/jupyterhub_config.py, on a real Hub."""

import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus

from gateways import Server
from helpers import wait_for

ACCESS = "access:services!service=warmcell"
ON_A_KERNEL = [("GET", ""), ("POST", "/interrupt"), ("POST", "/restart"), ("DELETE", "")]


def listed(server):
    return [f"/api/kernels/{kernel['id']}" for kernel in server.http.get("/api/kernels").json()]


def printed(server, kernel, code):
    with server.channels(kernel) as channels:
        return channels.printed(channels.execute(code))


def owner_of(gateway, kernel):
    return gateway.http.get(kernel).json()["warmcell"]["owner"]


def test_two_users_servers_get_their_own_kernels(gateway, hub, servers):
    ada, bob = servers
    with ada.kernel() as hers, bob.kernel() as his:
        assert printed(ada, hers, "import os; word = 'hers'; print(os.getcwd())") == "/workspace\n"
        assert printed(bob, his, "print('word' in dir())") == "False\n"
        assert printed(ada, hers, "print(word)") == "hers\n"
        assert (owner_of(gateway, hers), owner_of(gateway, his)) == ("ada", "bob")
        for name, server, kernel in [("ada", ada, hers), ("bob", bob, his)]:
            token = hub.server_token(name)
            # A server lists only what it has started, whatever the gateway tells it. So ask both.
            assert listed(server) == listed(Server(gateway.url, token)) == [kernel]
            assert token not in printed(server, kernel, "import os; print(os.environ)")
            assert token not in gateway.log.read_text() + (gateway.state_dir / "audit.jsonl").read_text()
    assert listed(gateway) == []


def test_neither_reaches_the_others_kernel_by_its_id(gateway, hub, servers):
    ada, bob = servers
    with ada.kernel() as hers, bob.kernel() as his:
        for name, server, other, kernel in [("ada", ada, bob, his), ("bob", bob, ada, hers)]:
            printed(other, kernel, "kept = 1")
            direct = Server(gateway.url, hub.server_token(name))
            for method, path in [*ON_A_KERNEL, ("POST", "/execute"), ("POST", "/tokens")]:
                assert direct.http.request(method, kernel + path).status_code == 404
            for method, path in ON_A_KERNEL:
                # Jupyter Server answers 500 to the restart of any kernel that it does not know.
                refusal = 500 if path == "/restart" else 404
                assert server.http.request(method, kernel + path).status_code == refusal
            for way in (server, direct):
                with pytest.raises(InvalidStatus, match="404"), way.channels(kernel):
                    pass
            assert Server(other.url, server.token).http.get(kernel).status_code == 403
            assert printed(other, kernel, "print(kept)") == "1\n"


def test_a_token_needs_the_services_scope_and_a_user(gateway, hub):
    def answer(token):
        return Server(gateway.url, token).http.get("/api/kernels")

    assert answer(hub.new_token("ada", scopes=[ACCESS])["token"]).status_code == 200
    for name, scope in [("ada", "read:users!user"), ("admin", "access:services!service=other")]:
        refusal = answer(hub.new_token(name, scopes=[scope])["token"])
        assert (refusal.status_code, ACCESS in refusal.text) == (403, True)
    assert "access:services" in hub.ask("GET", "/user")["scopes"]
    assert answer(hub.service_token).status_code == 403
    assert answer("0" * 32).status_code == 401


def test_the_hubs_admin_is_an_owner_like_any_other(gateway, hub):
    admin = Server(gateway.url, hub.new_token("admin")["token"])
    with gateway.kernel(), admin.kernel() as own:
        assert listed(admin) == [own]
        assert owner_of(gateway, own) == "hub:admin"
        assert admin.http.get("/metrics").status_code == 403


def test_a_respawned_server_has_a_new_token_and_the_same_owner(gateway, hub):
    (server,) = hub.spawn("cy")
    before = Server(gateway.url, hub.server_token("cy"))
    left = server.create()
    printed(server, left, "word = 'kept'")
    hub.stop_server("cy")  # with SIGINT, on which a server leaves its kernels

    (server,) = hub.spawn("cy")
    after = Server(gateway.url, hub.server_token("cy"))
    assert after.token != before.token
    assert (listed(server), listed(after)) == ([], [left])
    assert printed(after, left, "print(word)") == "kept\n"
    after.http.delete(left)

    assert owner_of(gateway, server.create()) == "cy"
    hub.server_process("cy").terminate()  # on which it shuts them down
    wait_for(lambda: not listed(gateway))


def test_a_deleted_token_stops_working_and_its_websocket_is_closed(gateway, hub):
    doomed = hub.new_token("ada")
    ada, still_ada = Server(gateway.url, doomed["token"]), Server(gateway.url, hub.new_token("ada")["token"])
    with (
        still_ada.kernel() as kernel,
        still_ada.channels(kernel, "kept") as kept,
        ada.channels(kernel) as cut,
    ):
        hub.ask("DELETE", f"/users/ada/tokens/{doomed['id']}")
        with pytest.raises(ConnectionClosed):
            cut.next("nothing")
        assert ada.http.get(kernel).status_code == 401
        assert kept.printed(kept.execute("print(1)")) == "1\n"
