/*
 * The programs for a pod, whose veth a CNI has made in the node's namespace. The verdicts are those
 * of filter.c, and only the paths differ:
 *
 *   pod ══ CNI's veth ──┬── kernel lane ──► the CNI's own programs, and on as usual
 *                       └── all the rest ─► a veth of ours, its "shadow", into the edge
 *
 * So neither a bridge nor the node's firewall and routes ever see a packet that was not allowed.
 *
 * The proxy and the resolver connect from the pod's address, and their packets enter the CNI's veth
 * as the pod's own do. So the cluster's policies and egress addresses apply to them. Their replies
 * are known by their port, and never reach the pod.
 *
 * Inbound packets are judged on the pod's own end of the veth. Cilium and Calico deliver with
 * bpf_redirect_peer, which skips every hook of the node's end. But gVisor reads the link through a
 * packet socket, which precedes any hook there. So its pods are judged on the node's end too.
 */
#pragma once

#include <linux/if_packet.h>

#define NEXT TC_ACT_UNSPEC
#define NEIGHBOUR_SOLICITATION 135
#define NEIGHBOUR_ADVERTISEMENT 136
/* 169.254.0.1, from which the gateway's connections come. */
#define EDGE_ADDRESS 0xa9fe0001
/* The mark of a packet from the edge. A veth clears marks, so only the node itself can forge it. */
#define FROM_EDGE 0x5a9d6a7e
/* In the tc_index of a packet that the node's end has admitted. Unlike a mark, that crosses a veth. */
#define ADMITTED 0x5a00
/* In the tc_index of a reply that the pod's end has sent back out. A packet socket cannot set that. */
#define TURNED_BACK 0x5a01
/* The ports that the proxy and the resolver connect from. */
#define FIRST_LANE_PORT 2048
#define LAST_LANE_PORT 15999
#define BY_SANDBOX (1u << 31)

/* Set at random. It is the hardware source of such a reply, since a filter in the pod can set tc_index. */
const volatile __u64 turned_back = 0;

/* Each pod is here under its veth, under its shadow's end on the node, and BY_SANDBOX. */
struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(map_flags, BPF_F_NO_PREALLOC);
	__uint(max_entries, 1 << 16);
	__type(key, __u32);
	__type(value, struct pod);
} pods SEC(".maps");

struct arp {
	__u8 kinds[8];
	__u8 sender_hardware[ETH_ALEN];
	__be32 sender;
} __attribute__((packed));

static __always_inline bool same_hardware(const __u8 *a, const __u8 *b)
{
	return !((a[0] ^ b[0]) | (a[1] ^ b[1]) | (a[2] ^ b[2]) | (a[3] ^ b[3]) | (a[4] ^ b[4]) | (a[5] ^ b[5]));
}

static __always_inline bool is_discovery(const struct packet *p)
{
	return p->is_v6 && is_icmp(p) && p->fragment == WHOLE &&
	       (p->icmp_type == NEIGHBOUR_SOLICITATION || p->icmp_type == NEIGHBOUR_ADVERTISEMENT);
}

/* Its own address, or the link-local one that ends as its hardware address does. */
static __always_inline bool is_own(const struct address *a, const struct sandbox *sandbox, const struct pod *pod)
{
	__u32 ending = 0xfeu << 24 | pod->hardware[3] << 16 | pod->hardware[4] << 8 | pod->hardware[5];

	return same_address(a, &sandbox->v6) ||
	       (a->words[0] == bpf_htonl(0xfe800000) && a->words[3] == bpf_htonl(ending));
}

/* A pod needs its neighbours' hardware addresses, and may claim no address but its own. */
static __always_inline int vet_arp(struct __sk_buff *skb, const struct sandbox *sandbox, const struct pod *pod)
{
	struct arp arp;

	if (skb->len > ETH_ZLEN || bpf_skb_load_bytes(skb, ETH_HLEN, &arp, sizeof(arp)))
		return DROP;
	return arp.sender == sandbox->v4.words[3] && same_hardware(arp.sender_hardware, pod->hardware) ? NEXT : DROP;
}

static __always_inline int vet_discovery(struct __sk_buff *skb, const struct packet *p,
					 const struct sandbox *sandbox, const struct pod *pod)
{
	struct address target;

	/* A header, a target, and at most one option, which is a hardware address. */
	if (skb->len > p->payload_offset + 32 || bpf_skb_load_bytes(skb, p->payload_offset + 8, &target, sizeof(target)))
		return DROP;
	if (!is_own(&p->source, sandbox, pod))
		return DROP;
	/* To an address off the link, it would be routed like any other packet. */
	if (p->destination.words[0] != bpf_htonl(0xff020000) && p->destination.words[0] != bpf_htonl(0xfe800000) &&
	    (p->destination.words[0] != sandbox->v6.words[0] || p->destination.words[1] != sandbox->v6.words[1]))
		return DROP;
	return p->icmp_type == NEIGHBOUR_SOLICITATION || is_own(&target, sandbox, pod) ? NEXT : DROP;
}

static __always_inline int to_edge(struct __sk_buff *skb, const struct pod *pod)
{
	/* The frame is addressed to the pod's gateway, which on a bridge is not this port. */
	bpf_skb_change_type(skb, PACKET_HOST);
	return bpf_redirect_peer(pod->shadow, 0);
}

static __always_inline bool is_lane_port(__be16 port)
{
	return bpf_ntohs(port) >= FIRST_LANE_PORT && bpf_ntohs(port) <= LAST_LANE_PORT;
}

static __always_inline bool is_address_of(const struct sandbox *sandbox, const struct address *address)
{
	return same_address(address, &sandbox->v4) || same_address(address, &sandbox->v6);
}

/* Whether an inbound packet answers the proxy or the resolver. A pod's own UDP keeps its replies. */
static __always_inline bool is_for_lanes(struct __sk_buff *skb, __u32 ifindex, const struct packet *p)
{
	struct flow_key key = inbound_key(ifindex, p);

	if (p->fragment != WHOLE || (is_icmp(p) && !(is_icmp_error(p) && quoted_key(skb, p, &key))))
		return false;
	return is_lane_port(key.source_port) && (key.protocol == IPPROTO_TCP || !bpf_map_lookup_elem(&flows, &key));
}

SEC("classifier")
int from_pod(struct __sk_buff *skb)
{
	__u32 link = skb->ifindex, ifindex;
	struct pod *pod = bpf_map_lookup_elem(&pods, &link);
	struct sandbox *sandbox;
	struct packet p = {};
	struct ethhdr frame;
	__u64 cookie = turned_back;
	int fault, action;

	if (!pod)
		return DROP;
	ifindex = pod->sandbox;
	sandbox = bpf_map_lookup_elem(&sandboxes, &ifindex);
	if (!sandbox || bpf_skb_load_bytes(skb, 0, &frame, sizeof(frame)))
		return DROP;
	if (skb->mark == FROM_EDGE) {
		skb->mark = 0;
		return NEXT;
	}
	if (skb->tc_index == TURNED_BACK && same_hardware(frame.h_source, (__u8 *)&cookie))
		return to_edge(skb, pod);
	if (!same_hardware(frame.h_source, pod->hardware))
		return DROP;
	if (!skb->vlan_present && skb->protocol == bpf_htons(ETH_P_ARP))
		return vet_arp(skb, sandbox, pod);

	fault = parse(skb, &p);
	if (fault == PARSED && is_discovery(&p))
		return vet_discovery(skb, &p, sandbox, pod);
	/* Whatever a rule may open, the gateway's connections end in the edge. */
	if (fault == PARSED && p.protocol == IPPROTO_TCP && !p.opens && !p.is_v6 &&
	    p.destination.words[3] == bpf_htonl(EDGE_ADDRESS) && same_address(&p.source, &sandbox->v4))
		return to_edge(skb, pod);

	p.edge = pod->edge + 1;
	action = leave(skb, ifindex, sandbox, &p, fault);
	/* It could otherwise write into a connection of the proxy's, or pass for one. The edge refuses it. */
	if ((action == TC_ACT_REDIRECT || (action == WITHIN_GROUP && p.opens)) && p.protocol == IPPROTO_TCP &&
	    p.fragment != LATER_FRAGMENT && is_lane_port(p.source_port)) {
		turn_back(ifindex, sandbox, &p, FROM_LANE_PORT);
		action = DELIVER;
	}
	if (action == TC_ACT_REDIRECT || action == WITHIN_GROUP)
		return NEXT;
	return action == DELIVER ? to_edge(skb, pod) : action;
}

/*
 * Only the edge and the pod's group may open a connection, and there may be no connection tracking.
 * An ifindex means nothing outside its namespace, so there the address names the pod, and `only` is
 * 0. Returns TC_ACT_REDIRECT for a packet that is the edge's.
 */
static __always_inline int judge_inbound(struct __sk_buff *skb, __u32 only)
{
	struct sandbox *sandbox;
	struct packet p = {};
	struct flow_key key;
	__u32 ifindex, *owner;
	int lane;

	if (skb->protocol == bpf_htons(ETH_P_ARP))
		return NEXT;
	if (parse(skb, &p) != PARSED)
		return DROP;
	if (is_discovery(&p))
		return NEXT;
	owner = bpf_map_lookup_elem(&owners, &p.destination);
	if (!owner || (only && *owner != only))
		return DROP;
	ifindex = *owner;
	sandbox = bpf_map_lookup_elem(&sandboxes, &ifindex);
	if (!sandbox)
		return DROP;
	/* execd authenticates a caller only by the edge's address. */
	if (!p.is_v6 && p.source.words[3] == bpf_htonl(EDGE_ADDRESS))
		return DROP;
	lane = source_lane(sandbox, &p);
	if (is_member(lane))
		return admit_member(skb, ifindex, sandbox, &p, lane) == FORWARDED ? NEXT : DROP;
	if (p.opens)
		return DROP;
	if (is_for_lanes(skb, ifindex, &p))
		return TC_ACT_REDIRECT;
	key = inbound_key(ifindex, &p);
	if (p.protocol == IPPROTO_UDP && p.fragment != LATER_FRAGMENT && !bpf_map_lookup_elem(&flows, &key))
		return DROP;
	return may_enter(skb, ifindex, sandbox, &p, lane) ? NEXT : DROP;
}

/* On the ingress of the pod's own link, from where the only way to the edge is back out. */
SEC("classifier")
int to_pod(struct __sk_buff *skb)
{
	__u64 cookie = turned_back;
	int action;

	if (skb->mark == FROM_EDGE || skb->tc_index == ADMITTED) {
		skb->mark = 0;
		skb->tc_index = 0;
		return NEXT;
	}
	action = judge_inbound(skb, 0);
	if (action != TC_ACT_REDIRECT)
		return action;
	if (bpf_skb_store_bytes(skb, ETH_ALEN, &cookie, ETH_ALEN, 0))
		return DROP;
	skb->tc_index = TURNED_BACK;
	return bpf_redirect(skb->ifindex, 0);
}

/* On the egress of the node's end, for a pod that is read through a packet socket. */
SEC("classifier")
int toward_pod(struct __sk_buff *skb)
{
	__u32 link = skb->ifindex;
	struct pod *pod = bpf_map_lookup_elem(&pods, &link);
	int action;

	if (!pod)
		return DROP;
	action = judge_inbound(skb, pod->sandbox);
	if (action == NEXT)
		skb->tc_index = ADMITTED;
	if (action != TC_ACT_REDIRECT)
		return action;
	/* Every end of our own veths has this address. */
	if (bpf_skb_store_bytes(skb, 0, "\x02sgate", ETH_ALEN, 0))
		return DROP;
	return bpf_redirect(pod->shadow, 0);
}

/* On the shadow's end in the edge. Only there can a socket of the edge be assigned. */
SEC("classifier")
int into_edge(struct __sk_buff *skb)
{
	struct packet p = {};

	if (skb->mark & TO_PROXY && parse(skb, &p) == PARSED)
		steer(skb, &p);
	skb->mark &= ~TO_PROXY;
	return DELIVER;
}

/* A reset that no socket has sent takes any pod's shadow. */
static __always_inline struct pod *sender_of_reset(const struct packet *p)
{
	__u32 *owner = p->rst ? bpf_map_lookup_elem(&owners, &p->source) : NULL;
	__u32 key;

	if (!owner)
		return NULL;
	key = *owner | BY_SANDBOX;
	return bpf_map_lookup_elem(&pods, &key);
}

/* On the shadow's end on the node. A packet is for the pod, or else is sent in its name. */
SEC("classifier")
int out_of_edge(struct __sk_buff *skb)
{
	__u32 link = skb->ifindex, ifindex;
	struct pod *pod = bpf_map_lookup_elem(&pods, &link);
	struct sandbox *sandbox;
	struct packet p = {};
	int fault;

	if (!pod)
		return DROP;
	ifindex = pod->sandbox;
	sandbox = bpf_map_lookup_elem(&sandboxes, &ifindex);
	if (!sandbox)
		return DROP;
	fault = parse(skb, &p);
	skb->mark = FROM_EDGE;
	/* A virtual machine takes only the frames that are addressed to it. */
	if (is_address_of(sandbox, &p.destination))
		return bpf_skb_store_bytes(skb, 0, pod->hardware, ETH_ALEN, 0) ? DROP : bpf_redirect_peer(pod->veth, 0);

	if (fault != PARSED || is_icmp(&p) || !is_lane_port(p.source_port))
		return DROP;
	if (!is_address_of(sandbox, &p.source))
		pod = sender_of_reset(&p);
	if (!pod || bpf_skb_store_bytes(skb, 0, pod->node_hardware, ETH_ALEN, 0) ||
	    bpf_skb_store_bytes(skb, ETH_ALEN, pod->hardware, ETH_ALEN, 0))
		return DROP;
	return bpf_redirect(pod->veth, BPF_F_INGRESS);
}
