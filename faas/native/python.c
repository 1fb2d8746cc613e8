/*
 * The ring as three Python functions. Only functions of CPython's stable ABI are used and no object
 * layout is assumed, so one build serves every interpreter and needs none of their headers.
 */
#include "ring.h"

#include <stdlib.h>
#include <string.h>
#include <sys/types.h>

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
int PyBytes_AsStringAndSize(PyObject *bytes, char **data, ssize_t *size);
int PyDict_SetItem(PyObject *dict, PyObject *key, PyObject *value);
void *PyEval_SaveThread(void);
void PyEval_RestoreThread(void *thread);
long PyLong_AsLong(PyObject *number);
PyObject *PyLong_FromLong(long number);
PyObject *PyTuple_GetItem(PyObject *tuple, ssize_t index);
PyObject *PyUnicode_AsEncodedString(PyObject *text, const char *encoding, const char *errors);
PyObject *PyUnicode_DecodeUTF8(const char *data, ssize_t size, const char *errors);
void Py_IncRef(PyObject *object);
void Py_DecRef(PyObject *object);

/*
 * A variable that changes with every call. setenv never frees what it replaces, so the entry is
 * handed to putenv once and rewritten in place.
 */
struct variable {
    char entry[64];
    char *value;
    PyObject *key;
};

static struct variable activation_id, deadline;
static PyObject *environ_data;

static void define(struct variable *variable, const char *name)
{
    variable->value = stpcpy(stpcpy(variable->entry, name), "=");
    variable->key = PyBytes_FromString(name);
    putenv(variable->entry);
}

static int assign(struct variable *variable, const char *text, size_t length)
{
    memcpy(variable->value, text, length);
    variable->value[length] = '\0';
    PyObject *value = PyBytes_FromString(variable->value);
    if (value == NULL)
        return -1;
    int failed = PyDict_SetItem(environ_data, variable->key, value);
    Py_DecRef(value);
    return failed;
}

static int assign_number(struct variable *variable, uint64_t number)
{
    char digits[20];
    size_t first = sizeof digits;
    do {
        digits[--first] = (char)('0' + number % 10);
        number /= 10;
    } while (number > 0);
    return assign(variable, digits + first, sizeof digits - first);
}

/* attach(memory, bell, stdout, stderr, environ_data) -> errno */
static PyObject *attach(PyObject *self, PyObject *arguments)
{
    (void)self;
    int memory, bell, logs[RING_STREAMS];
    if (!PyArg_ParseTuple(arguments, "iiiiO", &memory, &bell, &logs[0], &logs[1], &environ_data))
        return NULL;
    Py_IncRef(environ_data);
    define(&activation_id, "__OW_ACTIVATION_ID");
    define(&deadline, "__OW_DEADLINE");
    return PyLong_FromLong(ring_attach(memory, bell, logs));
}

/* take() -> payload */
static PyObject *take(PyObject *self, PyObject *arguments)
{
    (void)self;
    (void)arguments;
    void *thread = PyEval_SaveThread();
    struct call call = ring_take();
    PyEval_RestoreThread(thread);
    if (assign(&activation_id, call.activation_id, ACTIVATION_ID_CHARS) != 0 ||
        assign_number(&deadline, call.deadline_epoch_ms) != 0)
        return NULL;
    return PyUnicode_DecodeUTF8(call.payload, (ssize_t)call.length, NULL);
}

/* exchange(status, reply) -> the next payload */
static PyObject *exchange(PyObject *self, PyObject *arguments)
{
    PyObject *text = PyTuple_GetItem(arguments, 1);
    if (text == NULL)
        return NULL;
    long status = PyLong_AsLong(PyTuple_GetItem(arguments, 0));
    /* A lone surrogate becomes \uXXXX, which is also how JSON writes it. */
    PyObject *reply = PyUnicode_AsEncodedString(text, NULL, "backslashreplace");
    char *data;
    ssize_t size;
    if (reply == NULL || PyBytes_AsStringAndSize(reply, &data, &size) != 0)
        return NULL;
    ring_reply((uint32_t)status, data, (size_t)size);
    Py_DecRef(reply);
    return take(self, NULL);
}

EXPORTED PyObject *manx_python_functions(void)
{
    static PyMethodDef methods[] = {
        {"attach", attach, METH_VARARGS, NULL},
        {"take", take, METH_NOARGS, NULL},
        {"exchange", exchange, METH_VARARGS, NULL},
    };
    return Py_BuildValue("(NNN)", PyCFunction_NewEx(&methods[0], NULL, NULL),
                         PyCFunction_NewEx(&methods[1], NULL, NULL),
                         PyCFunction_NewEx(&methods[2], NULL, NULL));
}
