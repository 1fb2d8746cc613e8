/*
 * stress ROUNDS SETTING...
 *
 * For the sanitizers: threads and tenants use one flow in every way at once, while it calls itself
 * over sockets, peers are replaced, and junk arrives. It is then closed with work under way.
 */
#include <pthread.h>
#include <stdatomic.h>
#include <sys/socket.h>
#include <unistd.h>

#include "support.h"

#define THREADS 3
#define SERVING_QUEUE 0
#define LARGEST 70000

static manxflow *flow;
static const manxflow_trace *local, *failing, *remote, *unanswered, *receiving, *replying;
static bool has_network;
static int rounds;
static atomic_bool is_over;
static atomic_int awaited_callbacks, answered_calls;
static uint8_t noise[LARGEST];

static void define_traces(void)
{
    local =
        define(flow, "local",
               STEPS(STEP("wrap", "body"), STEP("gzip", "field=body", "flag=packed"), STEP("fork"),
                     STEP("serialize", "json"), STEP("fork", "detached"), STEP("zstd"), STEP("end"),
                     STEP("parse", "json"), STEP("end"), STEP("set", "a:=[1]", "b=c"),
                     STEP("if", "packed", "and", "a.0", "==", "1"), STEP("gunzip", "field=body"),
                     STEP("end"), STEP("take", "body"), STEP("encrypt"), STEP("crc"),
                     STEP("check-crc"), STEP("decrypt"), STEP("copy")));
    failing = define(flow, "failing",
                     STEPS(STEP("fork"), STEP("crc"), STEP("fail"), STEP("end"), STEP("fork"),
                           STEP("decrypt"), STEP("end"), STEP("deflate")));
    remote = define(flow, "remote",
                    STEPS(STEP("zstd"), STEP("rpc-call", "method=echo"), STEP("encrypt"),
                          STEP("send", "to=self", "timeout-ms=60000"),
                          STEP("receive", "timeout-ms=60000"), STEP("decrypt"), STEP("rpc-read")));
    unanswered =
        define(flow, "unanswered",
               STEPS(STEP("send", "to=mute", "timeout-ms=2"), STEP("receive", "timeout-ms=2")));
    receiving = define(flow, "receiving", STEPS(STEP("decrypt"), STEP("rpc-read"), STEP("unzstd")));
    replying = define(flow, "replying", STEPS(STEP("rpc-reply"), STEP("encrypt"), STEP("send")));
}

/* Returns the other end of a connection that the flow serves, or -1. */
static int served_socket(manxflow_framing framing)
{
    int ends[2];
    manxflow_error error;
    socketpair(AF_UNIX, SOCK_STREAM, 0, ends);
    if (!manxflow_serve(flow, ends[0], framing, receiving, THREADS + 1, &error))
        return ends[1];
    EXPECT(strstr(error.text, "io_uring"), "%s", error.text);
    close(ends[1]);
    return -1;
}

static void connect_to_self(manxflow_framing framing)
{
    int socket = served_socket(framing);
    EXPECT(socket < 0 || !manxflow_connect(flow, "self", socket, framing, NULL), "refused");
}

static void send_junk(uint64_t *state)
{
    uint8_t junk[200];
    for (size_t i = 0; i < sizeof(junk); i++)
        junk[i] = (uint8_t)(below(state, 4) ? 0 : below(state, 256));
    int socket = served_socket(below(state, 2));
    EXPECT(write(socket, junk, below(state, sizeof(junk))) >= 0, "%m");
    close(socket);
}

static void *answer_calls(void *unused)
{
    while (!is_over) {
        manxflow_result *call = manxflow_wait(flow, SERVING_QUEUE, 5);
        if (call && !call->status) {
            manxflow_request reply = {call->data, call->size, .tenant = call->tenant,
                                      .origin = call->origin};
            manxflow_release(manxflow_run(flow, replying, &reply, NULL));
        }
        manxflow_release(call);
    }
    return unused;
}

static void check(manxflow_result *result)
{
    EXPECT(result, "a request was lost");
    const manxflow_trace *trace = result->context;
    if (trace == failing)
        EXPECT(result->status == MANXFLOW_FAILED || result->status == MANXFLOW_CORRUPT,
               "it passed");
    else if (trace == unanswered)
        EXPECT(result->status == MANXFLOW_TIMED_OUT || result->status == MANXFLOW_DISCONNECTED,
               "%s", result->error);
    else if (trace == local || result->status != MANXFLOW_DISCONNECTED)
        EXPECT(holds(result, noise, result->size) && result->size, "%s", result->error);
    answered_calls += trace == remote && !result->status;
    manxflow_release(result);
}

static void called_back(manxflow_result *result)
{
    check(result);
    awaited_callbacks--;
}

static manxflow_request choose_request(uint64_t *state, uint32_t queue)
{
    const manxflow_trace *traces[] = {local, local, failing, remote, remote, unanswered};
    return (manxflow_request){
        .data = noise,
        .size = 1 + below(state, LARGEST >> below(state, 12)),
        .context = (void *)traces[below(state, has_network ? COUNT(traces) : 3)],
        .priority = (uint8_t)below(state, 3),
        .tenant = below(state, THREADS),
        .queue = queue,
        .deadline_us = below(state, 2) * below(state, 5000),
    };
}

static void *make_requests(void *argument)
{
    uint32_t queue = (uint32_t)(uintptr_t)argument;
    uint64_t state = queue;
    for (int round = 0; round < rounds; round++) {
        int queued = 0;
        for (uint32_t left = below(&state, 12); left--;) {
            manxflow_request request = choose_request(&state, queue);
            request.done = below(&state, 3) ? NULL : called_back;
            awaited_callbacks += request.done != NULL;
            manxflow_status status = manxflow_submit(flow, request.context, &request, NULL);
            EXPECT(!status || status == MANXFLOW_BUSY, "status %d", status);
            awaited_callbacks -= status && request.done;
            queued += !status && !request.done;
        }
        manxflow_request request = choose_request(&state, queue);
        manxflow_result *result = manxflow_run(flow, request.context, &request, NULL);
        if (result)
            check(result);
        uint32_t upset = below(&state, 40);
        if (upset == 0)
            connect_to_self(below(&state, 2));
        else if (upset < 4 && has_network)
            send_junk(&state);
        else if (upset == 4)
            free(manxflow_report(flow));
        else if (upset == 5)
            manxflow_set_key(flow, queue, "unused", noise, 16, NULL);
        while (queued--)
            check(manxflow_wait(flow, queue, 90000));
    }
    return NULL;
}

int main(int count, const char **arguments)
{
    EXPECT(count >= 2, "see the top of its source");
    rounds = atoi(arguments[1]);
    arguments[1] = "workers=4";
    flow = open_flow(arguments + 1);
    fill(&(uint64_t){3}, noise, sizeof(noise));
    define_traces();
    int mute[2];
    socketpair(AF_UNIX, SOCK_STREAM, 0, mute);
    has_network = !manxflow_connect(flow, "mute", mute[0], MANXFLOW_TAGGED, NULL);
    connect_to_self(MANXFLOW_TAGGED);

    pthread_t server, threads[THREADS];
    pthread_create(&server, NULL, answer_calls, NULL);
    for (uintptr_t i = 0; i < THREADS; i++)
        pthread_create(&threads[i], NULL, make_requests, (void *)(i + 1));
    for (size_t i = 0; i < THREADS; i++)
        pthread_join(threads[i], NULL);
    is_over = true;
    pthread_join(server, NULL);

    for (uint64_t state = 0, left = 100; left--;) {
        manxflow_request request = choose_request(&state, 1);
        manxflow_submit(flow, request.context, &request, NULL);
    }
    manxflow_close(flow);
    EXPECT(!awaited_callbacks, "%d callbacks never came", awaited_callbacks);
    EXPECT(!has_network || answered_calls > rounds, "only %d calls were answered", answered_calls);
    return 0;
}
