"""The options of a prefill or a decode engine, and the peers that a decoder may connect to."""

import re
from collections.abc import Iterable
from ipaddress import IPv4Network, IPv6Network, ip_address, ip_network
from typing import Literal, NamedTuple, Self

from kvgrove import checks
from kvgrove.connector.nixl.agent import import_nixl
from kvgrove.connector.nixl.channel import Address
from kvgrove.errors import InvalidArgumentError

_DEFAULT_PORT = 5600
_PEER = re.compile(r"(?:\[([^\]]+)\]|([^:\s]+)):([0-9]{1,5})(?:-([0-9]{1,5}))?")


class _Peer(NamedTuple):
    network: IPv4Network | IPv6Network
    ports: range

    @classmethod
    def parse(cls, text: str) -> Self:
        parts = _PEER.fullmatch(checks.instance("each of peers", text, str))
        try:
            if parts and 0 < int(parts[3]) <= (last := int(parts[4] or parts[3])) <= 65535:
                return cls(ip_network(parts[1] or parts[2]), range(int(parts[3]), last + 1))
        except ValueError:
            pass
        raise InvalidArgumentError(
            "a peer is an IP address or a network, with a port or a range of them, such as "
            f"10.0.0.7:5600 or 10.0.0.0/24:5600-5607, and not {text!r}"
        )


class NixlConnector:
    """Makes an engine one half of a pair, which passes a prompt's blocks over NIXL.

    A `"prefill"` engine holds them, and listens for decoders on `host` and `port`. It holds them
    for `timeout_s` at most, and in no more than `max_held_share` of its pool. A `"decode"` engine
    connects only to its `peers`, and computes what has not arrived within `timeout_s`.

    `host` is an IP address of this machine. With a loopback address, NIXL stays on loopback too.
    """

    def __init__(
        self,
        role: Literal["prefill", "decode"],
        *,
        host: str = "127.0.0.1",
        port: int = _DEFAULT_PORT,
        peers: Iterable[str] = (f"127.0.0.1:{_DEFAULT_PORT}",),
        timeout_s: float = 30.0,
        max_held_share: float = 0.5,
    ) -> None:
        self.role = checks.choice("role", role, "prefill", "decode")
        self.host = _checked_host(host)
        self.port = checks.integer("port", port, 0, 65535)
        """With 0, the engine takes any free port when it is entered, and puts that here."""

        self.peers = peers
        self.timeout_s = checks.positive("timeout_s", timeout_s)
        self.max_held_share = checks.positive("max_held_share", max_held_share, 1)
        import_nixl()  # A missing extra shows before the model loads.

    @property
    def address(self) -> str:
        """Where a prefill engine listens, in the form that a decoder's `peers` take."""
        return str(Address(self.host, self.port))

    @property
    def is_local(self) -> bool:
        """Whether only this machine can reach it."""
        return ip_address(self.host).is_loopback

    @property
    def peers(self) -> Iterable[str]:
        """The prefill engines that a decoder may connect to. They can be replaced at any time."""
        return self._peer_texts

    @peers.setter
    def peers(self, peers: Iterable[str]) -> None:
        texts = checks.items("peers", peers)
        parsed = list(map(_Peer.parse, texts))
        for text, peer in zip(texts, parsed, strict=True):
            if self.is_local and not peer.network.is_loopback:
                raise InvalidArgumentError(
                    f"the peer {text} cannot reach an engine whose host is {self.host}: "
                    "give the host this machine's address on their network"
                )
        self._peer_texts, self._peers = texts, parsed

    def allows(self, address: Address) -> bool:
        """Return whether an address is among its peers. A host's name is never looked up."""
        try:
            host = ip_address(address.host)
        except ValueError:
            return False
        return any(host in peer.network and address.port in peer.ports for peer in self._peers)


def _checked_host(host: str) -> str:
    checks.instance("host", host, str)
    try:
        if not (address := ip_address(host)).is_unspecified:
            return str(address)
    except ValueError:
        pass
    raise InvalidArgumentError(
        f"host must be one IP address of this machine, which its peers can reach, not {host!r}"
    )
