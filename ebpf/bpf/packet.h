/* Reads the few header fields that a verdict needs. */
#pragma once

#include <stdbool.h>

#include <linux/bpf.h>
#include <linux/if_ether.h>
#include <linux/in.h>
#include <linux/ip.h>
#include <linux/ipv6.h>
#include <linux/tcp.h>
#include <linux/udp.h>

#include <bpf/bpf_endian.h>
#include <bpf/bpf_helpers.h>

#include "layout.h"

#define PARSED (-1)

enum fragment { WHOLE, FIRST_FRAGMENT, LATER_FRAGMENT };

struct packet {
	struct address source;
	struct address destination;
	__be16 source_port;
	__be16 destination_port;
	__u32 fragment_id;
	__u32 payload_offset;
	__u8 fragment;
	__u8 protocol;
	__u8 icmp_type;
	bool is_v6;
	/* A TCP segment that asks for a new connection. */
	bool opens;
	bool syn, fin, rst;
	/* A TCP segment with no data. */
	bool is_bare;
	/* The sequence number that follows the segment, and the one that it acknowledges. */
	__u32 sequence_end;
	__u32 acknowledged;
	/* Zero in the edge. Elsewhere, one more than the id of the edge's namespace. */
	__u32 edge;
};

struct fragment_header {
	__u8 next;
	__u8 reserved;
	__be16 offset_and_more;
	__be32 id;
};

static __always_inline __u32 now(void)
{
	return bpf_ktime_get_coarse_ns() / 1000000000;
}

static __always_inline bool is_mapped(const struct address *a)
{
	return !a->words[0] && !a->words[1] && a->words[2] == bpf_htonl(0xffff);
}

static __always_inline bool same_address(const struct address *a, const struct address *b)
{
	return a->words[0] == b->words[0] && a->words[1] == b->words[1] &&
	       a->words[2] == b->words[2] && a->words[3] == b->words[3];
}

static __always_inline bool is_icmp(const struct packet *p)
{
	return p->protocol == (p->is_v6 ? IPPROTO_ICMPV6 : IPPROTO_ICMP);
}

static __always_inline int parse_v4(struct __sk_buff *skb, struct packet *p)
{
	struct iphdr ip;

	if (bpf_skb_load_bytes(skb, ETH_HLEN, &ip, sizeof(ip)))
		return MALFORMED;
	p->source.words[2] = p->destination.words[2] = bpf_htonl(0xffff);
	p->source.words[3] = ip.saddr;
	p->destination.words[3] = ip.daddr;
	p->protocol = ip.protocol;
	p->payload_offset = ETH_HLEN + sizeof(ip);
	p->fragment_id = ip.id;
	if (ip.frag_off & bpf_htons(0x1fff))
		p->fragment = LATER_FRAGMENT;
	else if (ip.frag_off & bpf_htons(0x2000))
		p->fragment = FIRST_FRAGMENT;
	/* Options include source routes, which would change where the packet ends up. */
	return ip.version == 4 && ip.ihl == 5 ? PARSED : MALFORMED;
}

/* Of the extension headers only Fragment is read. Any other shows as an unknown protocol. */
static __always_inline int parse_v6(struct __sk_buff *skb, struct packet *p)
{
	struct fragment_header fragment;
	struct ipv6hdr ip;

	if (bpf_skb_load_bytes(skb, ETH_HLEN, &ip, sizeof(ip)))
		return MALFORMED;
	__builtin_memcpy(&p->source, &ip.saddr, sizeof(p->source));
	__builtin_memcpy(&p->destination, &ip.daddr, sizeof(p->destination));
	p->is_v6 = true;
	p->protocol = ip.nexthdr;
	p->payload_offset = ETH_HLEN + sizeof(ip);
	/* A mapped address on the wire would borrow the verdict of an IPv4 packet. */
	if (ip.version != 6 || is_mapped(&p->source) || is_mapped(&p->destination))
		return MALFORMED;
	if (p->protocol != IPPROTO_FRAGMENT)
		return PARSED;

	if (bpf_skb_load_bytes(skb, p->payload_offset, &fragment, sizeof(fragment)))
		return MALFORMED;
	p->protocol = fragment.next;
	p->payload_offset += sizeof(fragment);
	p->fragment_id = fragment.id;
	p->fragment = fragment.offset_and_more & bpf_htons(0xfff8) ? LATER_FRAGMENT : FIRST_FRAGMENT;
	return PARSED;
}

static __always_inline int parse_transport(struct __sk_buff *skb, struct packet *p)
{
	struct tcphdr tcp;
	struct udphdr udp;
	__u32 length;

	/* TCP has no need to fragment, and a split header would hide its flags. */
	if (p->fragment != WHOLE && p->protocol != IPPROTO_UDP)
		return STRAY_FRAGMENT;
	if (p->fragment == LATER_FRAGMENT)
		return PARSED;

	if (p->protocol == IPPROTO_TCP) {
		if (bpf_skb_load_bytes(skb, p->payload_offset, &tcp, sizeof(tcp)))
			return MALFORMED;
		p->source_port = tcp.source;
		p->destination_port = tcp.dest;
		p->opens = tcp.syn && !tcp.ack;
		p->syn = tcp.syn;
		p->fin = tcp.fin;
		p->rst = tcp.rst;
		length = skb->len - p->payload_offset - tcp.doff * 4;
		p->is_bare = !length;
		p->sequence_end = bpf_ntohl(tcp.seq) + length + tcp.syn + tcp.fin;
		p->acknowledged = bpf_ntohl(tcp.ack_seq);
		return PARSED;
	}
	if (p->protocol == IPPROTO_UDP) {
		if (bpf_skb_load_bytes(skb, p->payload_offset, &udp, sizeof(udp)))
			return MALFORMED;
		p->source_port = udp.source;
		p->destination_port = udp.dest;
		return PARSED;
	}
	if (is_icmp(p))
		return bpf_skb_load_bytes(skb, p->payload_offset, &p->icmp_type, 1) ? MALFORMED : PARSED;
	return UNKNOWN_PROTOCOL;
}

/* Returns PARSED for TCP, UDP and ICMP, or else the outcome that says why not. */
static __always_inline int parse(struct __sk_buff *skb, struct packet *p)
{
	int result;

	/* The kernel has already moved a VLAN tag out of the frame. */
	if (skb->vlan_present)
		return VLAN_TAG;
	if (skb->protocol == bpf_htons(ETH_P_IP))
		result = parse_v4(skb, p);
	else if (skb->protocol == bpf_htons(ETH_P_IPV6))
		result = parse_v6(skb, p);
	else
		return UNKNOWN_PROTOCOL;
	return result == PARSED ? parse_transport(skb, p) : result;
}
