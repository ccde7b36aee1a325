"""Chooses the network interface on which a rank's gloo groups listen. Needs no torch.

Left alone, gloo listens on the address of the machine's host name. Often that is 127.0.1.1, out of reach.
"""

import fcntl
import ipaddress
import os
import socket
import struct
import sys
from contextlib import suppress

from megalm.distributed.environ import ON_LOOPBACK, unless_set
from megalm.launch.cpu import read_or_empty

SIOCGIFADDR = 0x8915  # Linux's request for an interface's IPv4 address.


def address_towards(host: str, port: int) -> str | None:
    """This machine's address on its route to `host`. None if that is loopback, as it may be on `host` itself."""
    for family, kind, _, _, address in socket.getaddrinfo(host, port, type=socket.SOCK_DGRAM):
        with suppress(OSError), socket.socket(family, kind) as probe:
            probe.connect(address)  # On a datagram socket this only looks the route up.
            own: str = probe.getsockname()[0]
            if not ipaddress.ip_address(own).is_loopback:
                return own
    return None


def interface_variables(own_address: str | None) -> dict[str, str]:
    """The environment that has gloo listen on the interface of `own_address`, or on loopback. The user's own wins."""
    if own_address is None:
        return unless_set(ON_LOOPBACK)
    if "GLOO_SOCKET_IFNAME" in os.environ:
        return {}
    if name := interface_with(own_address):
        return {"GLOO_SOCKET_IFNAME": name}
    print(
        f"warning: found no interface whose first address is {own_address}, so gloo listens on the address of "
        f"{socket.gethostname()}. If the ranks cannot connect, set GLOO_SOCKET_IFNAME.",
        file=sys.stderr,
    )
    return {}


def interface_with(address: str) -> str | None:
    """The interface that has this address. On IPv4 it must be the interface's first, which is the one gloo takes."""
    wanted = ipaddress.ip_address(address.partition("%")[0])
    if wanted.version == 6:
        rows = [line.split() for line in read_or_empty("/proc/net/if_inet6").splitlines()]
        return next((row[-1] for row in rows if row[0] == wanted.packed.hex()), None)
    for _, name in socket.if_nameindex() if sys.platform == "linux" else ():
        with suppress(OSError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
            if fcntl.ioctl(probe, SIOCGIFADDR, struct.pack("40s", name.encode()))[20:24] == wanted.packed:
                return name
    return None
