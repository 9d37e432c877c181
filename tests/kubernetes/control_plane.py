"""etcd, the API server, the controllers, the scheduler and DNS, as plain processes in the lab."""

import json
import secrets
import subprocess

import network
from isolation import FOLDER, flags, start
from programs import run

from helpers import wait_for

AUTHORITY = FOLDER / "authority.crt"
ADMIN = FOLDER / "admin.kubeconfig"

_CERTIFICATE, _KEY = FOLDER / "server.crt", FOLDER / "server.key"
_TOKENS = FOLDER / "tokens.csv"
_ETCD = "http://127.0.0.1:2379"


def start_all():
    _make_certificates()
    add_user("admin", "system:masters", ADMIN)
    for node in network.NODES:
        add_user(f"system:node:node{node}", "system:nodes", kubeconfig_of(node))

    start(
        "etcd",
        "etcd",
        *flags(data_dir=FOLDER / "etcd", listen_client_urls=_ETCD, advertise_client_urls=_ETCD),
    )
    start("api-server", "kube-apiserver", *_api_server_flags())
    wait_for(lambda: subprocess.run(["kubectl", "get", "--raw=/readyz"], capture_output=True).returncode == 0)

    alone = flags(kubeconfig=ADMIN, leader_elect="false", secure_port=0)
    own = flags(
        root_ca_file=AUTHORITY, service_account_private_key_file=_KEY, flex_volume_plugin_dir=FOLDER / "flex"
    )
    start("controllers", "kube-controller-manager", *alone, *own)
    start("scheduler", "kube-scheduler", *alone)

    # It knows the cluster's names, and forwards no others.
    zone = f"cluster.local {{\nbind {network.LAB}\nkubernetes {{\nkubeconfig {ADMIN} lab\n}}\n}}\n"
    (FOLDER / "Corefile").write_text(zone)
    start("dns", "coredns", "-conf", FOLDER / "Corefile")


def kubeconfig_of(node):
    return FOLDER / f"node{node}.kubeconfig"


def add_user(name, group, kubeconfig):
    token = secrets.token_hex(16)
    with _TOKENS.open("a") as file:
        print(token, name, name, group, sep=",", file=file)
    cluster = {"server": f"https://{network.LAB}:6443", "certificate-authority": str(AUTHORITY)}
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "lab", "cluster": cluster}],
        "users": [{"name": "lab", "user": {"token": token}}],
        "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "lab"}}],
        "current-context": "lab",
    }
    kubeconfig.touch(0o600)
    kubeconfig.write_text(json.dumps(config))


def _make_certificates():
    """The API server's one key serves clients, calls kubelets and signs service accounts' tokens."""
    new = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-noenc", "-days", "1"]
    authority_key = AUTHORITY.with_suffix(".key")
    run(*new, "-subj", "/CN=lab", "-keyout", authority_key, "-out", AUTHORITY)
    extensions = (
        "basicConstraints=CA:FALSE",
        "extendedKeyUsage=serverAuth,clientAuth",
        f"subjectAltName=IP:{network.LAB},IP:{network.API_SERVICE}",
    )
    signed = ["-CA", AUTHORITY, "-CAkey", authority_key]
    signed += [word for extension in extensions for word in ("-addext", extension)]
    run(*new, *signed, "-subj", "/O=system:masters/CN=api-server", "-keyout", _KEY, "-out", _CERTIFICATE)


def _api_server_flags():
    return flags(
        etcd_servers=_ETCD,
        feature_gates="SizeBasedListCostEstimate=false",  # with this etcd, it only floods the log
        bind_address=network.LAB,
        advertise_address=network.LAB,
        service_cluster_ip_range=network.SERVICES,
        allow_privileged="true",
        tls_cert_file=_CERTIFICATE,
        tls_private_key_file=_KEY,
        client_ca_file=AUTHORITY,
        token_auth_file=_TOKENS,
        authorization_mode="Node,RBAC",
        service_account_issuer="https://kubernetes.default.svc",
        service_account_key_file=_KEY,
        service_account_signing_key_file=_KEY,
        kubelet_client_certificate=_CERTIFICATE,
        kubelet_client_key=_KEY,
        kubelet_preferred_address_types="InternalIP",
    )
