"""The lab's addresses. Its own namespace is a switch, with the control plane and the stores on it."""

from isolation import cover, ip

LAB = "10.77.0.1"
PODS, SERVICES = "10.78.0.0/16", "10.79.0.0/24"
EVERYTHING = "10.76.0.0/14"
API_SERVICE = "10.79.0.1"
NODES = (1, 2)


def address_of(node):
    return f"10.77.0.{10 + node}"


def pods_of(node):
    return f"10.78.{node}.0/24"


def _routes_to_pods(nodes):
    return [f"route add {pods_of(node)} via {address_of(node)}" for node in nodes]


def make_switch():
    """From here, Services are found by name, and reached through the first node."""
    ip(
        "link add switch up type bridge",
        f"address add {LAB}/24 dev switch",
        *_routes_to_pods(NODES),
        f"route add {SERVICES} via {address_of(NODES[0])}",
    )
    cover("/etc/resolv.conf", f"nameserver {LAB}\n")
    cover("/etc/hosts", f"127.0.0.1 localhost\n{LAB} lab\n")


def plug_in(node, pid):
    """Give the namespace of `pid` an eth0 on the switch."""
    ip(f"link add port{node} up master switch type veth peer name eth0 netns {pid}")


def set_port(node, state):
    ip(f"link set port{node} {state}")


def configure(node):
    """In a node, once it is plugged in."""
    ip(
        "link set eth0 up",
        f"address add {address_of(node)}/24 dev eth0",
        *_routes_to_pods(set(NODES) - {node}),
        f"route add {SERVICES} dev eth0",
    )
