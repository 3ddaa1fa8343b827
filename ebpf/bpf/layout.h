/* What the kernel program shares with its loader. src/layout.rs mirrors this file. */
#pragma once

#include <linux/types.h>

/* An IPv6 address, or an IPv4 one in its mapped form, so that one table serves both. */
struct address {
	__be32 words[4];
};

struct sandbox {
	struct address v4;
	struct address v6;
	/* Names the sandbox's entries in `prefixes`. Changing it swaps the whole policy at once. */
	__u32 table;
	/* The event budget: how many were sent in which second. */
	__u32 second;
	__u32 events;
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

enum lane {
	LANE_FORWARD = 1,
	LANE_CHECKED = 2,
};

enum outcome {
	FORWARDED,
	REFUSED,
	WRONG_SOURCE,
	VLAN_TAG,
	UNKNOWN_PROTOCOL,
	STRAY_FRAGMENT,
	MALFORMED,
};

struct event {
	__u32 ifindex;
	__u8 outcome;
	__u8 protocol;
	__u16 port;
	struct address address;
};
