/*
 * Each sandbox's quotas of shared resources. A race between CPUs only makes a count inexact.
 */
#pragma once

#include "packet.h"

#define EVENTS_PER_SECOND 1000
/* Queries over the quota that still reach the resolver, which answers SERVFAIL and says why. */
#define SPARE_QUERIES 2000
/* The edge gives up on a handshake within the period, and its listeners hold 4,096 in all. */
#define MAX_HANDSHAKES 128
#define HANDSHAKE_SECONDS 8
/* How far ahead of its bandwidth a sandbox may run. */
#define BURST_NANOSECONDS 500000000ull

/* Set by the loader. Zero means no limit. */
const volatile __u32 dns_per_second = 0;
const volatile __u32 connections_per_second = 0;
const volatile __u32 kernel_connections = 0;
const volatile __u64 bytes_per_second = 0;

static __always_inline bool spend(struct allowance *allowance, __u32 period, __u32 cost, __u64 most)
{
	if (allowance->period != period)
		*allowance = (struct allowance){ period, 0 };
	if (allowance->spent >= (__s64)most)
		return false;
	__sync_fetch_and_add(&allowance->spent, cost);
	return true;
}

static __always_inline bool may_report(struct sandbox *sandbox)
{
	return spend(&sandbox->events, now(), 1, EVENTS_PER_SECOND);
}

static __always_inline bool may_connect(struct sandbox *sandbox)
{
	return !connections_per_second || spend(&sandbox->connections, now(), 1, connections_per_second);
}

static __always_inline bool may_begin_handshake(struct sandbox *sandbox)
{
	return spend(&sandbox->handshakes, now() / HANDSHAKE_SECONDS, 1, MAX_HANDSHAKES);
}

static __always_inline void end_handshake(struct sandbox *sandbox)
{
	__sync_fetch_and_add(&sandbox->handshakes.spent, -1);
}

/* The resolver's queue is measured in bytes, so a large datagram counts as several queries. */
static __always_inline bool may_query(struct __sk_buff *skb, struct sandbox *sandbox,
				      const struct packet *p)
{
	__u32 cost = p->fragment == WHOLE ? 1 + skb->len / 256 : 256;

	return !dns_per_second ||
	       spend(&sandbox->queries, now(), cost, (__u64)dns_per_second + SPARE_QUERIES);
}

/*
 * `due` is when all that has passed would have passed at the allowed rate. A bare acknowledgement
 * may run further ahead, so that a transfer one way does not stall one the other way. So may the
 * rest of a datagram that has begun.
 */
static __always_inline bool may_carry(struct __sk_buff *skb, __u64 *due, const struct packet *p)
{
	__u64 time;

	if (!bytes_per_second)
		return true;
	time = bpf_ktime_get_coarse_ns();
	if (*due < time)
		*due = time;
	if (*due - time > (p->is_bare || p->fragment == LATER_FRAGMENT ? 4 : 1) * BURST_NANOSECONDS)
		return false;
	__sync_fetch_and_add(due, skb->len * 1000000000ull / bytes_per_second);
	return true;
}

static __always_inline bool may_receive(struct __sk_buff *skb, struct sandbox *sandbox,
					const struct packet *p)
{
	/* A reset is never retransmitted, so it is never dropped here. */
	return (p->rst && p->is_bare) || may_carry(skb, &sandbox->received_due, p);
}
