/* The public calls that give a flow its sockets and ports. */
#include <unistd.h>

#include "api.h"
#include "net/sockets.h"

static struct connection *adopt(int socket, enum role role, manxflow_framing framing,
                                manxflow_error *error)
{
    int type = 0, is_listening = 0;
    getsockopt(socket, SOL_SOCKET, SO_TYPE, &type, &(socklen_t){sizeof(type)});
    getsockopt(socket, SOL_SOCKET, SO_ACCEPTCONN, &is_listening, &(socklen_t){sizeof(type)});
    struct connection *connection = NULL;
    if (type != SOCK_STREAM || (is_listening && role == PEER))
        refuse(error, MANXFLOW_INVALID, "%d is not a connected stream socket", socket);
    else if (framing > (role == PEER ? MANXFLOW_HTTP : MANXFLOW_LENGTH))
        refuse(error, MANXFLOW_INVALID, "framing %d is not one that it can have", framing);
    else if (!(connection = connection_new(socket, is_listening ? LISTENER : role, framing)))
        no_memory(error);
    return connection;
}

/* The flow owns the socket even if it refuses it. `connection` is NULL after an error. */
static manxflow_status hand_over(struct runtime *runtime, int socket, struct connection *connection,
                                 manxflow_error *error)
{
    if (connection && net_add_connection(runtime, connection, error))
        return MANXFLOW_OK;
    close(socket);
    free(connection);
    return error->status;
}

manxflow_status manxflow_serve(manxflow *flow, int socket, manxflow_framing framing,
                               const manxflow_trace *trace, uint32_t number, manxflow_error *error)
{
    manxflow_error ignored;
    error = error ?: &ignored;
    struct runtime *runtime = runtime_of(flow, error);
    struct tenant *tenant = runtime ? tenant_for_inbound(runtime, trace, number, error) : NULL;
    struct connection *connection = tenant ? adopt(socket, CLIENT, framing, error) : NULL;
    if (connection) {
        connection->trace = trace;
        connection->tenant = tenant;
    }
    return hand_over(runtime, socket, connection, error);
}

manxflow_status manxflow_connect(manxflow *flow, const char *name, int socket,
                                 manxflow_framing framing, manxflow_error *error)
{
    manxflow_error ignored;
    error = error ?: &ignored;
    struct runtime *runtime = runtime_of(flow, error);
    struct connection *connection = NULL;
    if (!*name || strlen(name) > MAX_NAME)
        refuse(error, MANXFLOW_INVALID, "a peer's name has 1 to %d bytes", MAX_NAME);
    else if (runtime && (connection = adopt(socket, PEER, framing, error)))
        strcpy(connection->name, name);
    return hand_over(runtime, socket, connection, error);
}

manxflow_status manxflow_serve_port(manxflow *flow, uint16_t port, const manxflow_trace *trace,
                                    uint32_t number, manxflow_error *error)
{
    manxflow_error ignored;
    error = error ?: &ignored;
    struct runtime *runtime = runtime_of(flow, error);
    struct tenant *tenant = runtime ? tenant_for_inbound(runtime, trace, number, error) : NULL;
    return tenant && port_start(runtime, port, trace, tenant, error) ? MANXFLOW_OK : error->status;
}
