/*
 * The handler's side of the memory that it shares with the server. The dispatcher's ring.rs is the
 * other side. The bell is an eventfd that the handler writes to wake the server.
 */
#ifndef MANX_RING_H
#define MANX_RING_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/socket.h>

#define RING_VERSION 1
#define RING_SLOTS 24
#define RING_STREAMS 2
#define ACTIVATION_ID_CHARS 32
#define MAX_VARIABLES_BYTES 16384

#define EXPORTED __attribute__((visibility("default")))

/*
 * The server moves a slot from EMPTY to POSTED and may take it back. The handler moves it to TAKEN
 * and then DONE. Both leave POSTED by compare-and-swap, so a call runs here or is recalled.
 */
enum slot_state { SLOT_EMPTY, SLOT_POSTED, SLOT_TAKEN, SLOT_DONE };

enum sleep { AWAKE, ON_FUTEX, IN_EVENT_LOOP };

enum effect_filter { FILTER_NONE, FILTER_WRITES, FILTER_WRITES_AND_READS };

/* Returns the filter's listener, or a negative errno. */
int effect_filter_install(int bell, bool has_shared_folders);

struct slot {
    _Alignas(128) _Atomic uint32_t state;
    uint32_t area;   /* holds the payload, and then the reply */
    uint32_t length; /* of a reply that does not fit: its full length */
    uint32_t status;
    uint64_t deadline_epoch_ms;
    uint64_t started_ns;
    uint64_t finished_ns;
    _Atomic uint64_t blocked_ns;
    uint64_t log_end[RING_STREAMS]; /* bytes written to each stream when the call ended */
    char activation_id[ACTIVATION_ID_CHARS];
    /* Blocks divide a call into stretches of running. */
    _Atomic uint32_t blocks;
    uint32_t long_stretches; /* bit n: stretch n took more than brief_ns; the last bit: any later */
    uint32_t brief_stretches;  /* those expected to be brief, which start without asking */
    _Atomic uint32_t cpu;      /* where it last started or woke, plus one; the server clears it */
    uint32_t variables_length; /* they follow the payload and its terminator */
};

struct ring {
    uint32_t version;
    uint32_t area_bytes;
    uint32_t spin_ns;
    _Atomic uint32_t watched;     /* the server wants the bell when a call blocks or wakes */
    _Atomic uint32_t bell_armed;  /* set by the server, cleared by whoever rings */
    _Atomic uint32_t sleeping;    /* an enum sleep: how the handler must be woken for a call */
    _Atomic uint32_t log_version; /* odd while the server reads a stream */
    uint32_t brief_ns;
    _Atomic uint64_t log_read[RING_STREAMS];
    _Atomic uint32_t asking;           /* woken, and waiting for the server to clear this */
    _Atomic uint64_t blocked_since_ns; /* zero unless the call is blocked */
    /* In network order: the API's IPv4 address, and the one that this handler calls it from. */
    uint32_t api_address;
    uint32_t own_address;
    uint32_t api_port;
    _Atomic uint32_t filter;  /* an enum effect_filter; the server clears it to let us go on */
    _Atomic int32_t listener; /* its descriptor plus one, or a negative errno */
    uint32_t max_result_bytes;
    struct slot slots[RING_SLOTS];
    char areas[];
};

_Static_assert(sizeof(struct slot) == 128, "layout is shared with ring.rs");
_Static_assert(offsetof(struct ring, slots) == 128, "layout is shared with ring.rs");

enum { STATUS_RETURNED = 0, STATUS_DETACHED = 4 };

struct call {
    char *payload; /* with room for a terminator */
    size_t length;
    const char *activation_id;
    uint64_t deadline_epoch_ms;
    /* Each is NAME=value, or NAME to unset it, and a zero byte. Every call names the same ones. */
    const char *variables;
    size_t variables_length;
};

/* Maps `memory`, and closes it. `logs` are read ends of standard output and error. Returns 0 or an
 * errno. */
int ring_attach(int memory, int bell, const int logs[RING_STREAMS]);
/* Waits for the next call. */
struct call ring_take(void);
/* The same for an event loop. After a false, the server wakes the loop for the next call. */
bool ring_try_take(struct call *call);
/* Zero in a process that the function has forked. */
size_t ring_max_result_bytes(void);
void ring_reply(uint32_t status, const char *reply, size_t length);
/* Touches the pages that ring_reply does, to take their faults early. It sends nothing. */
void ring_rehearse(uint32_t status, const char *reply, size_t length);
/* Has a connection to the node's API come from the address that names this handler. */
void ring_mark_connection(int fd, const struct sockaddr *peer, socklen_t peer_size);

/*
 * detached.c: a concurrent handler answers each call with STATUS_DETACHED at once, and later sends
 * its log and its result in frames. A frame's kind is a status, or one of these.
 */
enum { FRAME_STDOUT = 5, FRAME_STDERR = 6, FRAME_DECLINED = 7 };
/* False if this process is not the handler, and so has sent nothing. */
bool detached_send(int socket, const char *activation_id, uint32_t kind, const char *bytes,
                   size_t length);

/* True on the thread that runs a call, while it runs one and is not already counted as blocked. */
bool ring_in_call(void);
void ring_block(void);
void ring_wake(void);

#endif
