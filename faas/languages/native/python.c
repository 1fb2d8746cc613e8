/*
 * The handler's loop, for Python. Only functions of CPython's stable ABI are used and no object
 * layout is assumed, so one build serves every interpreter and needs none of their headers.
 */
#include "environment.h"

#include <errno.h>
#include <linux/capability.h>
#include <string.h>
#include <sys/syscall.h>
#include <sys/types.h>
#include <unistd.h>

typedef struct PyObject PyObject;

typedef struct {
    const char *name;
    PyObject *(*function)(PyObject *self, PyObject *arguments);
    int flags;
    const char *doc;
} PyMethodDef;

enum { METH_VARARGS = 1, METH_NOARGS = 4 };

int PyArg_ParseTuple(PyObject *arguments, const char *format, ...);
PyObject *Py_BuildValue(const char *format, ...);
PyObject *PyCFunction_NewEx(PyMethodDef *method, PyObject *self, PyObject *module);
PyObject *PyBytes_FromString(const char *text);
PyObject *PyBytes_FromStringAndSize(const char *text, ssize_t size);
int PyDict_DelItem(PyObject *dict, PyObject *key);
int PyBytes_AsStringAndSize(PyObject *bytes, char **data, ssize_t *size);
int PyDict_SetItem(PyObject *dict, PyObject *key, PyObject *value);
PyObject *PyDict_GetItem(PyObject *dict, PyObject *key);
void PyErr_Clear(void);
void *PyEval_SaveThread(void);
void PyEval_RestoreThread(void *thread);
PyObject *PyLong_FromLong(long number);
PyObject *PyObject_CallFunctionObjArgs(PyObject *function, ...);
PyObject *PySequence_GetItem(PyObject *sequence, ssize_t index);
PyObject *PyUnicode_InternFromString(const char *text);
PyObject *PyUnicode_Join(PyObject *separator, PyObject *parts);
PyObject *PyUnicode_AsEncodedString(PyObject *text, const char *encoding, const char *errors);
PyObject *PyUnicode_DecodeUTF8(const char *data, ssize_t size, const char *errors);
void Py_DecRef(PyObject *object);

/* From glibc 2.32. With no other thread, nothing needs the interpreter's lock between calls. */
extern char __libc_single_threaded __attribute__((weak));

static PyObject *zero, *empty_text, *stream_keys[RING_STREAMS], *variable_keys[VARIABLES];
/* Borrowed from the caller of attach, which keeps them for the life of the process. */
static PyObject *environ_data, *sys_names, *streams[RING_STREAMS];
static bool needs_slow_path;

/* attach(memory, bell, stdout, stderr, environ_data, sys_names, (stdout, stderr)) -> errno */
static PyObject *attach(PyObject *self, PyObject *arguments)
{
    (void)self;
    int memory, bell, logs[RING_STREAMS];
    if (!PyArg_ParseTuple(arguments, "iiiiOO(OO)", &memory, &bell, &logs[0], &logs[1],
                          &environ_data, &sys_names, &streams[0], &streams[1]))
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

/* Sets the call's variables, and returns its parameters. `rescan` reads what `scan` refuses. */
static PyObject *open_call(struct call call, PyObject *scan, PyObject *rescan)
{
    environment_assign(&call);
    for (int i = 0; i < VARIABLES; i++) {
        PyObject *value = PyBytes_FromString(environment_value(i));
        bool is_set = value != NULL && PyDict_SetItem(environ_data, variable_keys[i], value) == 0;
        Py_DecRef(value);
        if (!is_set)
            return NULL;
    }
    if (!mirror_own_variables(&call))
        return NULL;
    PyObject *payload = PyUnicode_DecodeUTF8(call.payload, (ssize_t)call.length, NULL);
    if (payload == NULL)
        return NULL;
    PyObject *scanned = PyObject_CallFunctionObjArgs(scan, payload, zero, NULL);
    if (scanned == NULL) {
        PyErr_Clear();
        scanned = PyObject_CallFunctionObjArgs(rescan, payload, zero, NULL);
    }
    Py_DecRef(payload);
    PyObject *parameters = scanned == NULL ? NULL : PySequence_GetItem(scanned, 0);
    Py_DecRef(scanned);
    return parameters;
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
static bool answer_plainly(PyObject *encode, PyObject *result,
                           void (*send)(uint32_t, const char *, size_t))
{
    if (needs_slow_path || !streams_are_unchanged())
        return false;
    PyObject *chunks = PyObject_CallFunctionObjArgs(encode, result, zero, NULL);
    PyObject *text = chunks == NULL ? NULL : PyUnicode_Join(empty_text, chunks);
    PyObject *bytes = to_utf8(text);
    char *data = NULL;
    ssize_t size = 0;
    if (bytes == NULL || PyBytes_AsStringAndSize(bytes, &data, &size) != 0)
        PyErr_Clear();
    bool is_plain = size > 0 && (data[0] == '{' || data[0] == '[');
    if (is_plain)
        send(STATUS_RETURNED, data, (size_t)size);
    Py_DecRef(bytes);
    Py_DecRef(text);
    Py_DecRef(chunks);
    return is_plain;
}

/*
 * run_calls(main, scan, rescan, encode) -> result
 *
 * Answers calls until one raises or needs the slow path, and leaves that one for Python to answer.
 * When many actions share the cores every call starts with cold caches, and each line of Python run
 * around the function would cost several misses.
 */
static PyObject *run_calls(PyObject *self, PyObject *arguments)
{
    (void)self;
    PyObject *function, *scan, *rescan, *encode;
    if (!PyArg_ParseTuple(arguments, "OOOO", &function, &scan, &rescan, &encode))
        return NULL;
    for (;;) {
        PyObject *parameters = open_call(take(), scan, rescan);
        if (parameters == NULL)
            return NULL;
        PyObject *result = PyObject_CallFunctionObjArgs(function, parameters, NULL);
        Py_DecRef(parameters);
        if (result == NULL || !answer_plainly(encode, result, ring_reply))
            return result;
        Py_DecRef(result);
    }
}

/*
 * rehearse(scan, encode)
 *
 * A new fork faults on each page that it first writes, and on each page of code. A handler that
 * will answer only one call takes those faults here, before the call arrives.
 */
static PyObject *rehearse(PyObject *self, PyObject *arguments)
{
    (void)self;
    PyObject *scan, *encode;
    if (!PyArg_ParseTuple(arguments, "OO", &scan, &encode))
        return NULL;
    char payload[] = "{\"key\":[\"text\",1,1000,0.5,true,null,{}]}";
    char id[ACTIVATION_ID_CHARS] = "00000000000000000000000000000000";
    struct call call = {payload, strlen(payload), id, 0, NULL, 0};
    PyObject *parameters = open_call(call, scan, scan);
    if (parameters == NULL)
        return NULL;
    answer_plainly(encode, parameters, ring_rehearse);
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

/* Returns 0 or an errno. Through ctypes, this would cost each handler dozens of copied pages. */
static PyObject *drop_capabilities(PyObject *self, PyObject *arguments)
{
    (void)self;
    (void)arguments;
    struct __user_cap_header_struct header = {.version = _LINUX_CAPABILITY_VERSION_3};
    struct __user_cap_data_struct none[_LINUX_CAPABILITY_U32S_3] = {0};
    return PyLong_FromLong(syscall(SYS_capset, &header, none) == 0 ? 0 : errno);
}

EXPORTED PyObject *manx_python_functions(void)
{
    static PyMethodDef methods[] = {
        {"attach", attach, METH_VARARGS, NULL},
        {"run_calls", run_calls, METH_VARARGS, NULL},
        {"request_slow_path", request_slow_path, METH_NOARGS, NULL},
        {"reply", reply, METH_VARARGS, NULL},
        {"rehearse", rehearse, METH_VARARGS, NULL},
        {"drop_capabilities", drop_capabilities, METH_NOARGS, NULL},
    };
    zero = PyLong_FromLong(0);
    empty_text = PyUnicode_InternFromString("");
    stream_keys[0] = PyUnicode_InternFromString("stdout");
    stream_keys[1] = PyUnicode_InternFromString("stderr");
    for (int i = 0; i < VARIABLES; i++)
        variable_keys[i] = PyBytes_FromString(variable_names[i]);
    return Py_BuildValue(
        "(NNNNNN)", PyCFunction_NewEx(&methods[0], NULL, NULL),
        PyCFunction_NewEx(&methods[1], NULL, NULL), PyCFunction_NewEx(&methods[2], NULL, NULL),
        PyCFunction_NewEx(&methods[3], NULL, NULL), PyCFunction_NewEx(&methods[4], NULL, NULL),
        PyCFunction_NewEx(&methods[5], NULL, NULL));
}
