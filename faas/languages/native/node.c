/*
 * What a Node.js handler cannot do in JavaScript, as an addon. Only Node-API is used, whose ABI is
 * stable, so one build serves every version and needs no headers.
 */
#include "environment.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

typedef struct env *napi_env;
typedef struct value *napi_value;
typedef struct info *napi_callback_info;
typedef napi_value (*napi_callback)(napi_env, napi_callback_info);

int napi_create_array(napi_env, napi_value *);
int napi_create_function(napi_env, const char *, size_t, napi_callback, void *, napi_value *);
int napi_create_double(napi_env, double, napi_value *);
int napi_create_int32(napi_env, int32_t, napi_value *);
int napi_create_string_utf8(napi_env, const char *, size_t, napi_value *);
int napi_get_buffer_info(napi_env, napi_value, void **, size_t *);
int napi_get_cb_info(napi_env, napi_callback_info, size_t *, napi_value *, napi_value *, void **);
int napi_get_value_int32(napi_env, napi_value, int32_t *);
int napi_get_value_string_utf8(napi_env, napi_value, char *, size_t, size_t *);
int napi_set_element(napi_env, napi_value, uint32_t, napi_value);
int napi_set_named_property(napi_env, napi_value, const char *, napi_value);
int napi_throw_error(napi_env, const char *code, const char *message);

enum { MAX_PACKET_BYTES = 65536, MAX_DESCRIPTORS = 5, MAX_ARGUMENTS = 4 };

static int control = -1;

static napi_value argument(napi_env env, napi_callback_info info, size_t index)
{
    napi_value arguments[MAX_ARGUMENTS];
    size_t count = MAX_ARGUMENTS;
    napi_get_cb_info(env, info, &count, arguments, NULL, NULL);
    return arguments[index];
}

static int number_argument(napi_env env, napi_callback_info info, size_t index)
{
    int32_t number = -1;
    napi_get_value_int32(env, argument(env, info, index), &number);
    return number;
}

/* The caller frees it. */
static char *text_argument(napi_env env, napi_callback_info info, size_t index, size_t *length)
{
    napi_value value = argument(env, info, index);
    *length = 0;
    napi_get_value_string_utf8(env, value, NULL, 0, length);
    char *text = malloc(*length + 1);
    if (text == NULL)
        abort();
    napi_get_value_string_utf8(env, value, text, *length + 1, length);
    return text;
}

static napi_value string(napi_env env, const char *text, size_t length)
{
    napi_value value = NULL;
    napi_create_string_utf8(env, text, length, &value);
    return value;
}

/* report(json) */
static napi_value report(napi_env env, napi_callback_info info)
{
    size_t length;
    char *packet = text_argument(env, info, 0, &length);
    send(control, packet, length, MSG_NOSIGNAL);
    free(packet);
    return NULL;
}

/* receive() -> the descriptors of the next order. It exits once the server has let go. */
static napi_value receive(napi_env env, napi_callback_info info)
{
    (void)info;
    static char packet[MAX_PACKET_BYTES];
    _Alignas(struct cmsghdr) char attached[CMSG_SPACE(MAX_DESCRIPTORS * sizeof(int))];
    struct msghdr message = {
        .msg_iov = &(struct iovec){packet, sizeof packet},
        .msg_iovlen = 1,
        .msg_control = attached,
        .msg_controllen = sizeof attached,
    };
    if (TEMP_FAILURE_RETRY(recvmsg(control, &message, MSG_CMSG_CLOEXEC)) <= 0)
        _exit(0);
    napi_value fds, fd;
    napi_create_array(env, &fds);
    struct cmsghdr *rights = CMSG_FIRSTHDR(&message);
    for (uint32_t i = 0; rights != NULL && CMSG_LEN((i + 1) * sizeof(int)) <= rights->cmsg_len;
         i++) {
        napi_create_int32(env, ((int *)CMSG_DATA(rights))[i], &fd);
        napi_set_element(env, fds, i, fd);
    }
    return fds;
}

/* attach(memory, bell, stdout, stderr) */
static napi_value attach(napi_env env, napi_callback_info info)
{
    int logs[] = {number_argument(env, info, 2), number_argument(env, info, 3)};
    int failure = ring_attach(number_argument(env, info, 0), number_argument(env, info, 1), logs);
    if (failure != 0)
        napi_throw_error(env, NULL, strerror(failure));
    environment_define();
    close(control);
    return NULL;
}

/* take() -> the next call's parameters, as JSON */
static napi_value take(napi_env env, napi_callback_info info)
{
    (void)info;
    struct call call = ring_take();
    environment_assign(&call);
    return string(env, call.payload, call.length);
}

/* reply(status, text) */
static napi_value reply(napi_env env, napi_callback_info info)
{
    size_t length;
    char *text = text_argument(env, info, 1, &length);
    ring_reply((uint32_t)number_argument(env, info, 0), text, length);
    free(text);
    return NULL;
}

/* detachCall() -> [activation id, deadline, parameters as JSON], or undefined if none is waiting */
static napi_value detach_call(napi_env env, napi_callback_info info)
{
    (void)info;
    struct call call;
    if (!ring_try_take(&call))
        return NULL;
    napi_value parts, deadline;
    napi_create_array(env, &parts);
    napi_create_double(env, (double)call.deadline_epoch_ms, &deadline);
    napi_set_element(env, parts, 0, string(env, call.activation_id, ACTIVATION_ID_CHARS));
    napi_set_element(env, parts, 1, deadline);
    napi_set_element(env, parts, 2, string(env, call.payload, call.length));
    ring_reply(STATUS_DETACHED, "", 0);
    return parts;
}

/* sendFrame(socket, activation id, kind, buffer) */
static napi_value send_frame(napi_env env, napi_callback_info info)
{
    char id[ACTIVATION_ID_CHARS + 1] = {0};
    void *bytes = NULL;
    size_t length = 0;
    napi_get_value_string_utf8(env, argument(env, info, 1), id, sizeof id, NULL);
    napi_get_buffer_info(env, argument(env, info, 3), &bytes, &length);
    detached_send(number_argument(env, info, 0), id, (uint32_t)number_argument(env, info, 2),
                  length > 0 ? bytes : "", length);
    return NULL;
}

EXPORTED napi_value napi_register_module_v1(napi_env env, napi_value exports)
{
    static const struct {
        const char *name;
        napi_callback function;
    } methods[] = {{"report", report},       {"receive", receive}, {"attach", attach},
                   {"take", take},           {"reply", reply},     {"detachCall", detach_call},
                   {"sendFrame", send_frame}};
    for (size_t i = 0; i < sizeof methods / sizeof *methods; i++) {
        napi_value function;
        napi_create_function(env, methods[i].name, strlen(methods[i].name), methods[i].function,
                             NULL, &function);
        napi_set_named_property(env, exports, methods[i].name, function);
    }
    control = fcntl(STDIN_FILENO, F_DUPFD_CLOEXEC, 0);
    int nothing = open("/dev/null", O_RDONLY);
    dup2(nothing, STDIN_FILENO);
    close(nothing);
    return exports;
}
