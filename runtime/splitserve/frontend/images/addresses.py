"""Which addresses are on the public internet."""

from ipaddress import IPv4Address, IPv4Network, IPv6Network, ip_address

_GLOBAL_UNICAST = IPv6Network("2000::/3")
_TRANSLATED = IPv6Network("64:ff9b::/96")  # how a cluster of IPv6 alone reaches IPv4
_SPECIAL = (
    IPv4Network("168.63.129.16/32"),  # Azure's host, as each of its machines sees it
    IPv4Network("192.0.0.0/24"),  # which older Pythons take for global
    IPv6Network("2001::/23"),  # this and the next have tunnels, to any IPv4 address
    IPv6Network("2002::/16"),
)


def is_public(text: str) -> bool:
    address = ip_address(text)
    if address in _TRANSLATED:
        address = IPv4Address(address.packed[-4:])
    if address.version == 6 and address not in _GLOBAL_UNICAST:
        return False
    return address.is_global and not address.is_multicast and not any(address in network for network in _SPECIAL)
