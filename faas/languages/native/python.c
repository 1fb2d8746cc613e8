/* The handler's loop, for Python. */
#include "python.h"
#include "environment.h"

#include <errno.h>
#include <linux/capability.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

/* From glibc 2.32. With no other thread, nothing needs the interpreter's lock between calls. */
extern char __libc_single_threaded __attribute__((weak));

static PyObject *stream_keys[RING_STREAMS], *variable_keys[VARIABLES];
/* Borrowed from the caller of attach, which keeps them for the life of the process. */
static PyObject *environ_data, *sys_names, *streams[RING_STREAMS], *parse_float, *decode_any;
static bool needs_slow_path;

/*
 * attach(memory, bell, stdout, stderr, environ_data, sys_names, (stdout, stderr), parse_float,
 *        decode_any) -> errno
 */
static PyObject *attach(PyObject *self, PyObject *arguments)
{
    (void)self;
    int memory, bell, logs[RING_STREAMS];
    if (!PyArg_ParseTuple(arguments, "iiiiOO(OO)OO", &memory, &bell, &logs[0], &logs[1],
                          &environ_data, &sys_names, &streams[0], &streams[1], &parse_float,
                          &decode_any))
        return NULL;
    environment_define();
    return PyLong_FromLong(ring_attach(memory, bell, logs));
}

static struct call take(void)
{
    bool is_alone = &__libc_single_threaded != NULL && __libc_single_threaded;
    void *thread = is_alone ? NULL : PyEval_SaveThread();
    struct call call = ring_take();
    if (thread != NULL)
        PyEval_RestoreThread(thread);
    return call;
}

static bool mirror_own_variables(const struct call *call)
{
    bool is_done = true;
    for (size_t at = 0; is_done && at < call->variables_length;) {
        const char *entry = call->variables + at, *equals = strchrnul(entry, '=');
        PyObject *name = PyBytes_FromStringAndSize(entry, equals - entry);
        PyObject *value = *equals == '\0' ? NULL : PyBytes_FromString(equals + 1);
        if (name != NULL && *equals == '\0' && PyDict_DelItem(environ_data, name) != 0)
            PyErr_Clear();
        is_done =
            name != NULL &&
            (*equals == '\0' || (value != NULL && PyDict_SetItem(environ_data, name, value) == 0));
        Py_DecRef(name);
        Py_DecRef(value);
        at += strlen(entry) + 1;
    }
    return is_done;
}

static PyObject *decode(struct call call)
{
    call.payload[call.length] = '\0';
    PyObject *parameters = json_decode(call.payload, parse_float);
    if (parameters != NULL)
        return parameters;
    PyObject *text = PyUnicode_DecodeUTF8(call.payload, (ssize_t)call.length, NULL);
    parameters = text == NULL ? NULL : PyObject_CallFunctionObjArgs(decode_any, text, NULL);
    Py_DecRef(text);
    return parameters;
}

/* Sets the call's variables, and returns its parameters. */
static PyObject *open_call(struct call call)
{
    environment_assign(&call);
    for (int i = 0; i < VARIABLES; i++) {
        PyObject *value = PyBytes_FromString(environment_value(i));
        bool is_set = value != NULL && PyDict_SetItem(environ_data, variable_keys[i], value) == 0;
        Py_DecRef(value);
        if (!is_set)
            return NULL;
    }
    return mirror_own_variables(&call) ? decode(call) : NULL;
}

/* A lone surrogate becomes \uXXXX, which is also how JSON writes it. */
static PyObject *to_utf8(PyObject *text)
{
    return text == NULL ? NULL : PyUnicode_AsEncodedString(text, NULL, "backslashreplace");
}

static bool streams_are_unchanged(void)
{
    return PyDict_GetItem(sys_names, stream_keys[0]) == streams[0] &&
           PyDict_GetItem(sys_names, stream_keys[1]) == streams[1];
}

/* False, with nothing sent, unless the result is plain JSON and nothing else needs doing. */
static bool answer_plainly(PyObject *result, void (*send)(uint32_t, const char *, size_t))
{
    size_t length;
    bool may_be_plain = !needs_slow_path && streams_are_unchanged();
    const char *text = may_be_plain ? json_encode(result, &length) : NULL;
    if (text != NULL) {
        streams_flush();
        send(STATUS_RETURNED, text, length);
    }
    return text != NULL;
}

/* try_reply(result) -> whether it was plain, and so has been sent */
static PyObject *try_reply(PyObject *self, PyObject *result)
{
    (void)self;
    return PyBool_FromLong(answer_plainly(result, ring_reply));
}

/*
 * run_calls(main) -> result
 *
 * Answers calls until one raises or needs the slow path, and leaves that one for Python to answer.
 * When many actions share the cores every call starts with cold caches, and each line of Python run
 * around the function would cost several misses.
 */
static PyObject *run_calls(PyObject *self, PyObject *function)
{
    (void)self;
    for (;;) {
        PyObject *parameters = open_call(take());
        if (parameters == NULL)
            return NULL;
        PyObject *result = PyObject_CallFunctionObjArgs(function, parameters, NULL);
        Py_DecRef(parameters);
        if (result == NULL || !answer_plainly(result, ring_reply))
            return result;
        Py_DecRef(result);
    }
}

/*
 * rehearse()
 *
 * A new fork faults on each page that it first writes, and on each page of code. A handler that
 * will answer only one call takes those faults here, before the call arrives.
 */
static PyObject *rehearse(PyObject *self, PyObject *arguments)
{
    (void)self;
    (void)arguments;
    char payload[] = "{\"key\":[\"text\",1,1000,0.5,true,null,{}]}";
    char id[ACTIVATION_ID_CHARS] = "00000000000000000000000000000000";
    struct call call = {payload, strlen(payload), id, 0, NULL, 0};
    PyObject *parameters = open_call(call);
    if (parameters == NULL)
        return NULL;
    answer_plainly(parameters, ring_rehearse);
    Py_DecRef(parameters);
    return Py_BuildValue("");
}

/* request_slow_path() makes run_calls return the current call's result. */
static PyObject *request_slow_path(PyObject *self, PyObject *arguments)
{
    (void)self;
    (void)arguments;
    needs_slow_path = true;
    return Py_BuildValue("");
}

/* reply(status, text) */
static PyObject *reply(PyObject *self, PyObject *arguments)
{
    (void)self;
    unsigned status;
    PyObject *text;
    if (!PyArg_ParseTuple(arguments, "IO", &status, &text))
        return NULL;
    PyObject *bytes = to_utf8(text);
    char *data;
    ssize_t size;
    if (bytes == NULL || PyBytes_AsStringAndSize(bytes, &data, &size) != 0)
        return NULL;
    needs_slow_path = false;
    ring_reply(status, data, (size_t)size);
    Py_DecRef(bytes);
    return Py_BuildValue("");
}

/*
 * detach_call() -> (activation id, deadline, payload), or None if no call is waiting
 *
 * The payload is left as text, so that a failure to decode it is the call's own.
 */
static PyObject *detach_call(PyObject *self, PyObject *arguments)
{
    (void)self;
    (void)arguments;
    struct call call;
    if (!ring_try_take(&call))
        return Py_BuildValue("");
    PyObject *id = PyBytes_FromStringAndSize(call.activation_id, ACTIVATION_ID_CHARS);
    PyObject *payload = PyBytes_FromStringAndSize(call.payload, (ssize_t)call.length);
    ring_reply(STATUS_DETACHED, "", 0);
    return Py_BuildValue("NKN", id, (unsigned long long)call.deadline_epoch_ms, payload);
}

/* send_frame(socket, activation id, kind, bytes) -> whether this process is the handler */
static PyObject *send_frame(PyObject *self, PyObject *arguments)
{
    (void)self;
    int socket, kind;
    char *id, *data;
    PyObject *bytes;
    ssize_t size;
    if (!PyArg_ParseTuple(arguments, "iyiO", &socket, &id, &kind, &bytes) ||
        PyBytes_AsStringAndSize(bytes, &data, &size) != 0)
        return NULL;
    return PyBool_FromLong(detached_send(socket, id, (uint32_t)kind, data, (size_t)size));
}

/* line_buffer(descriptor) -> (write, flush) */
static PyObject *line_buffer(PyObject *self, PyObject *descriptor)
{
    (void)self;
    static PyMethodDef write = {"write", stream_write, METH_O, NULL};
    static PyMethodDef flush = {"flush", stream_flush, METH_NOARGS, NULL};
    return Py_BuildValue("NN", PyCFunction_NewEx(&write, descriptor, NULL),
                         PyCFunction_NewEx(&flush, descriptor, NULL));
}

/* Returns 0 or an errno. Through ctypes, this would cost each handler dozens of copied pages. */
static PyObject *drop_capabilities(PyObject *self, PyObject *arguments)
{
    (void)self;
    (void)arguments;
    struct __user_cap_header_struct header = {.version = _LINUX_CAPABILITY_VERSION_3};
    struct __user_cap_data_struct none[_LINUX_CAPABILITY_U32S_3] = {0};
    return PyLong_FromLong(syscall(SYS_capset, &header, none) == 0 ? 0 : errno);
}

/* Returns a dict of the functions above. */
EXPORTED PyObject *manx_python_functions(void)
{
    static PyMethodDef methods[] = {
        {"attach", attach, METH_VARARGS, NULL},
        {"run_calls", run_calls, METH_O, NULL},
        {"try_reply", try_reply, METH_O, NULL},
        {"request_slow_path", request_slow_path, METH_NOARGS, NULL},
        {"reply", reply, METH_VARARGS, NULL},
        {"rehearse", rehearse, METH_NOARGS, NULL},
        {"detach_call", detach_call, METH_NOARGS, NULL},
        {"send_frame", send_frame, METH_VARARGS, NULL},
        {"line_buffer", line_buffer, METH_O, NULL},
        {"drop_capabilities", drop_capabilities, METH_NOARGS, NULL},
    };
    json_init();
    stream_keys[0] = PyUnicode_InternFromString("stdout");
    stream_keys[1] = PyUnicode_InternFromString("stderr");
    for (int i = 0; i < VARIABLES; i++)
        variable_keys[i] = PyBytes_FromString(variable_names[i]);
    PyObject *functions = PyDict_New();
    for (size_t i = 0; i < sizeof methods / sizeof *methods; i++)
        PyDict_SetItem(functions, PyUnicode_InternFromString(methods[i].name),
                       PyCFunction_NewEx(&methods[i], NULL, NULL));
    return functions;
}
