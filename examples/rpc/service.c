/*
 * An RPC service on libmanxflow. The built-in trace T1 receives, decrypts, unpacks and balances
 * each call, and T2 or T3 sends its response. What is left here is the service itself.
 *
 *   cc service.c $(pkg-config --cflags --libs manxflow) -pthread -o service
 *   ./service 7000 KEY-FILE
 *
 * The key file has 32 raw bytes. The methods are `upper` and `length`.
 */
#include <ctype.h>
#include <err.h>
#include <manxflow.h>
#include <netinet/in.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define WORKERS 2
#define WORKERS_SETTING "workers=2"
#define COMPRESSED_FROM_BYTES 1024

static manxflow *flow;
static const manxflow_trace *respond, *respond_compressed;

static void put_text(manxflow_builder *builder, const char *key, const char *text, size_t size)
{
    manxflow_put(builder, key, (manxflow_value){MANXFLOW_BYTES, .size = size, .data = text});
}

static void put_answer(manxflow_builder *builder, const char *method, manxflow_value body)
{
    char *text = malloc(body.size + 32);
    if (!text)
        err(1, "cannot answer");
    if (!strcmp(method, "upper")) {
        for (size_t i = 0; i < body.size; i++)
            text[i] = (char)toupper((unsigned char)body.data[i]);
        put_text(builder, "body", text, body.size);
    } else if (!strcmp(method, "length")) {
        put_text(builder, "body", text, (size_t)sprintf(text, "%zu", body.size));
    } else {
        const char *reason = "there is no such method";
        manxflow_put(builder, "error",
                     (manxflow_value){MANXFLOW_TEXT, .size = strlen(reason), .data = reason});
    }
    free(text);
}

static void answer(manxflow_builder *builder, const manxflow_result *call)
{
    manxflow_begin(builder, NULL, MANXFLOW_MAP);
    put_answer(builder, call->method, manxflow_get(call, "body"));
    manxflow_end(builder);
    manxflow_request response = {.origin = call->origin};
    manxflow_error error = {MANXFLOW_OK, ""};
    if (manxflow_finish(builder, &response))
        manxflow_release(
            manxflow_run(flow, response.size < COMPRESSED_FROM_BYTES ? respond : respond_compressed,
                         &response, &error));
    if (error.status)
        warnx("%s", error.text);
}

static void *work(void *queue)
{
    manxflow_builder *builder = manxflow_builder_new();
    for (manxflow_result *call;
         builder && (call = manxflow_wait(flow, (uint32_t)(uintptr_t)queue, -1));) {
        /* The client of a call that failed has already had a refusal. */
        if (call->status)
            warnx("%s", call->error);
        else
            answer(builder, call);
        manxflow_release(call);
    }
    errx(1, "there is not enough memory");
}

static int listen_on_loopback(uint16_t port)
{
    struct sockaddr_in address = {AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}, {0}};
    socklen_t size = sizeof(address);
    int listener = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (bind(listener, (struct sockaddr *)&address, size) || listen(listener, SOMAXCONN) ||
        getsockname(listener, (struct sockaddr *)&address, &size))
        err(1, "cannot listen on port %u", port);
    fprintf(stderr, "listening on 127.0.0.1:%u\n", ntohs(address.sin_port));
    return listener;
}

int main(int count, char **arguments)
{
    if (count != 3)
        errx(2, "usage: service PORT KEY-FILE");
    uint8_t key[33];
    FILE *file = fopen(arguments[2], "rb");
    if (!file)
        err(1, "cannot read %s", arguments[2]);
    size_t key_size = fread(key, 1, sizeof(key), file);
    fclose(file);

    manxflow_error error;
    if (!(flow = manxflow_open((const char *[]){WORKERS_SETTING, NULL}, &error)) ||
        manxflow_set_key(flow, MANXFLOW_EVERY_TENANT, NULL, key, key_size, &error) ||
        manxflow_serve(flow, listen_on_loopback((uint16_t)atoi(arguments[1])), MANXFLOW_TAGGED,
                       manxflow_find(flow, "T1", NULL), 0, &error))
        errx(1, "%s", error.text);
    respond = manxflow_find(flow, "T2", NULL);
    respond_compressed = manxflow_find(flow, "T3", NULL);

    pthread_t thread;
    for (uintptr_t queue = 1; queue < WORKERS; queue++)
        if (pthread_create(&thread, NULL, work, (void *)queue))
            errx(1, "cannot start a worker");
    work(0);
}
