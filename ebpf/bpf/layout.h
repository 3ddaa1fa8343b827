/* What the kernel program shares with its loader. src/layout.rs mirrors this file. */
#pragma once

#include <linux/types.h>

/* An IPv6 address, or an IPv4 one in its mapped form, so that one table serves both. */
struct address {
	__be32 words[4];
};

/* How much was spent in which period of time. */
struct allowance {
	__u32 period;
	__s32 spent;
};

struct sandbox {
	struct address v4;
	struct address v6;
	/* Names the sandbox's entries in `prefixes`. Changing it swaps the whole policy at once. */
	__u32 table;
	struct allowance events, connections, handshakes, queries;
	/* The bandwidth, from the sandbox and to it. */
	__u64 sent_due, received_due;
};

/* Links are by their ifindex. */
struct pod {
	/* The CNI's, and our own into the edge. */
	__u32 veth;
	__u32 shadow;
	/* The shadow's end in the edge. */
	__u32 sandbox;
	/* The id of the edge's namespace. */
	__u32 edge;
	__u8 hardware[6];
	/* That of the veth's end on the node. */
	__u8 node_hardware[6];
};

struct prefix_key {
	__u32 bits;
	__u32 table;
	struct address address;
};

struct port_key {
	__u32 bits;
	__u32 class;
	__u16 protocol;
	__be16 port;
};

struct flow_key {
	__u32 ifindex;
	__u32 protocol;
	__be16 source_port;
	__be16 destination_port;
	struct address destination;
};

/* Who opened a flow, and with whom. */
enum role {
	/* The sandbox, to anything but a member of its group. */
	OUTWARD,
	TO_MEMBER,
	FROM_MEMBER,
};

struct flow {
	/* The sequence numbers that the remote end and the sandbox expect next. */
	__u32 sent;
	__u32 received;
	__u32 expires;
	__u8 sent_fin;
	__u8 role;
	__u16 received_fin;
};

struct usage {
	__s32 flows;
	__u32 padding;
};

/* A sandbox may hold `floor`, and `weight` times what is left of `common`. */
struct share {
	__s64 floor;
	__s64 common;
	__s64 weight;
};

struct revoked {
	struct flow_key key;
	struct address source;
	__u32 sent;
	__u32 received;
	/* The remote end is a sandbox of this edge, and the node has never seen the connection. */
	__u32 is_direct;
};

enum lane {
	LANE_FORWARD = 1,
	LANE_CHECKED = 2,
	/* group.h explains these. */
	LANE_MEMBER = 4,
	LANE_ACCEPT = 8,
};

enum outcome {
	FORWARDED,
	REFUSED,
	WRONG_SOURCE,
	VLAN_TAG,
	UNKNOWN_PROTOCOL,
	STRAY_FRAGMENT,
	MALFORMED,
	OVER_KERNEL_CONNECTIONS,
	OVER_CONNECTIONS_PER_SECOND,
	OVER_HANDSHAKES,
	OVER_QUERIES,
	OVER_CONNTRACK,
	OVER_NAT_PORTS,
	MEMBERS_NOT_CURRENT,
	/* What became of a flow that was forwarded. */
	PEER_REFUSED,
	UNREACHABLE,
	UNANSWERED,
	MEMBER_IS_FULL,
	DENIED_BY_NEIGHBOUR,
	FROM_LANE_PORT,
};

struct event {
	__u32 ifindex;
	__u8 outcome;
	__u8 protocol;
	__u16 port;
	struct address address;
};
