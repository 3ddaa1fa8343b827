"""The world's name server."""

import dns.message
import dns.rcode
import dns.rdatatype
import dns.rrset

SOA = dns.rrset.from_text("example.", 60, "IN", "SOA", "ns.example. ops.example. 1 60 60 60 2")


class Zone:
    def __init__(self) -> None:
        self.records: dict[str, list[dns.rrset.RRset]] = {}
        self.queries: list[str] = []

    def add(self, name: str, kind: str, *values: str, ttl: int = 60, under: str = "") -> None:
        """Sets records. With `under`, they are sent with every answer for that other name."""
        rrset = dns.rrset.from_text(f"{name}.", ttl, "IN", kind, *values)
        others = self.records.get(under or name, [])
        kept = [old for old in others if (old.name, old.rdtype) != (rrset.name, rrset.rdtype)]
        self.records[under or name] = [*kept, rrset]

    def answer(self, wire: bytes, *, datagram: bool) -> bytes:
        """Gives one link of a CNAME chain at a time, as an authoritative server does."""
        query = dns.message.from_wire(wire)
        question = query.question[0]
        name = question.name.to_text(omit_final_dot=True).lower()
        self.queries.append(name)
        reply = dns.message.make_response(query, recursion_available=True)
        wanted = (question.rdtype, dns.rdatatype.CNAME)
        reply.answer = [rrset for rrset in self.records.get(name, []) if rrset.rdtype in wanted]
        if not reply.answer:
            reply.authority = [SOA]
        if name not in self.records:
            reply.set_rcode(dns.rcode.NXDOMAIN)
        limit = max(query.payload, 512) if datagram else 65535
        return reply.to_wire(max_size=limit, prefer_truncation=True)
