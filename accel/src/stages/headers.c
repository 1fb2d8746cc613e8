/* Headers in front of a payload: RPC's, and a packet's. */
#include <netinet/if_ether.h>
#include <netinet/in.h>

#include "base/process.h"
#include "stage.h"

#define RPC_VERSION 1

enum rpc_kind { RPC_CALL, RPC_REPLY, RPC_ERROR };

/* Big-endian. The method's name follows it, and then the payload. */
struct rpc_head {
    uint8_t version, kind;
    uint16_t method_size;
    uint32_t call;
};

static bool add_rpc(struct work *work, enum rpc_kind kind, uint32_t call, const char *method)
{
    struct rpc_head head = {RPC_VERSION, kind, htobe16((uint16_t)strlen(method)), htobe32(call)};
    buffer_add(work->out, &head, sizeof(head));
    buffer_add_text(work->out, method);
    return run_copy(work);
}

bool run_rpc_call(struct work *work)
{
    const char *method = work->options->method ?: work->rpc->method;
    if (!*method)
        return refuse(work->error, MANXFLOW_INVALID, "neither it nor the request names a method");
    work->rpc->awaited_call = (uint32_t)(next_unique_id() % UINT32_MAX) + 1;
    return add_rpc(work, RPC_CALL, work->rpc->awaited_call, method);
}

bool run_rpc_reply(struct work *work)
{
    return add_rpc(work, RPC_REPLY, work->rpc->answered_call, "");
}

bool run_rpc_error(struct work *work)
{
    return add_rpc(work, RPC_ERROR, work->rpc->answered_call, "");
}

bool run_rpc_read(struct work *work)
{
    struct rpc_head head = {0};
    memcpy(&head, work->in.data, min(work->in.size, sizeof(head)));
    size_t method_size = be16toh(head.method_size);
    if (head.version != RPC_VERSION || head.kind > RPC_ERROR || method_size > MAX_NAME ||
        sizeof(head) + method_size > work->in.size)
        return refuse(work->error, MANXFLOW_CORRUPT, "it has no RPC header of version %d",
                      RPC_VERSION);
    struct span method = {work->in.data + sizeof(head), method_size};
    work_narrow(work, sizeof(head) + method_size, 0);
    struct rpc *rpc = work->rpc;
    if (rpc->awaited_call && (head.kind == RPC_CALL || be32toh(head.call) != rpc->awaited_call))
        return refuse(work->error, MANXFLOW_CORRUPT, "it is not the reply to this call");
    rpc->awaited_call = 0;
    if (head.kind == RPC_ERROR)
        return refuse(work->error, MANXFLOW_FAILED, "%.*s", (int)min(work->in.size, 300),
                      work->in.data);
    if (head.kind == RPC_REPLY)
        return true;
    if (!is_utf8(method) || memchr(method.data, 0, method.size))
        return refuse(work->error, MANXFLOW_CORRUPT, "the method's name is not text");
    *(char *)mempcpy(rpc->method, method.data, method.size) = '\0';
    rpc->answered_call = be32toh(head.call);
    return true;
}

static size_t load16_be(const uint8_t *at)
{
    return (size_t)(at[0] << 8 | at[1]);
}

/* The offset of a frame's UDP header, or 0. `addresses` gets the IP source and destination. */
static size_t find_udp(struct span frame, struct span *addresses)
{
    enum { VLAN_BYTES = 4, IPV4_BYTES = 20, IPV6_BYTES = 40, FRAGMENTED = 0x3fff };
    size_t at = ETH_HLEN;
    if (frame.size >= at && load16_be(frame.data + at - 2) == ETH_P_8021Q)
        at += VLAN_BYTES;
    if (frame.size < at + IPV4_BYTES)
        return 0;
    const uint8_t *ip = frame.data + at;
    size_t type = load16_be(ip - 2), ipv4_size = 4 * (size_t)(ip[0] & 15);
    *addresses = type == ETH_P_IPV6 ? (struct span){ip + 8, 32} : (struct span){ip + 12, 8};
    if (type == ETH_P_IPV6 && ip[6] == IPPROTO_UDP)
        return at + IPV6_BYTES;
    bool is_udp = type == ETH_P_IP && ip[9] == IPPROTO_UDP && ipv4_size >= IPV4_BYTES;
    return is_udp && !(load16_be(ip + 6) & FRAGMENTED) ? at + ipv4_size : 0;
}

/* RFC 1071's sum of 16-bit words with end-around carry, which works in either byte order. */
static uint16_t internet_sum(uint64_t sum, struct span data)
{
    size_t whole = data.size / 4 * 4;
    for (size_t at = 0; at < whole; at += 4)
        sum += load32(data.data + at);
    uint32_t last = 0;
    memcpy(&last, data.data + whole, data.size - whole);
    for (sum += last; sum >> 16;)
        sum = (sum & 0xffff) + (sum >> 16);
    return (uint16_t)sum;
}

/*
 * Zero means that the sender made no checksum. One that leaves it to its network card writes only
 * the pseudo-header's sum, and that is what arrives over loopback or a veth.
 */
static bool matches_checksum(struct span datagram, struct span addresses)
{
    uint16_t given;
    memcpy(&given, datagram.data + 6, sizeof(given));
    uint16_t pseudo_header =
        internet_sum((uint64_t)htobe16(IPPROTO_UDP) + htobe16((uint16_t)datagram.size), addresses);
    return !given || given == pseudo_header || internet_sum(pseudo_header, datagram) == 0xffff;
}

bool run_udp_read(struct work *work)
{
    enum { UDP_BYTES = 8 };
    struct span addresses;
    size_t at = find_udp(work->in, &addresses);
    size_t size = at && at + UDP_BYTES <= work->in.size ? load16_be(work->in.data + at + 4) : 0;
    if (size < UDP_BYTES || at + size > work->in.size)
        return refuse(work->error, MANXFLOW_CORRUPT, "the packet is not a whole UDP datagram");
    if (!matches_checksum((struct span){work->in.data + at, size}, addresses))
        return refuse(work->error, MANXFLOW_CORRUPT, "the datagram does not match its checksum");
    size_t port = load16_be(work->in.data + at + 2);
    if (work->options->port && port != work->options->port)
        return refuse(work->error, MANXFLOW_FAILED, "the datagram is for port %zu", port);
    return work_narrow(work, at + UDP_BYTES, work->in.size - at - size);
}
