/*
 * What the handler uses of CPython. These functions are in its stable ABI and no object layout is
 * assumed, so one build serves every interpreter and needs none of their headers.
 */
#ifndef MANX_PYTHON_H
#define MANX_PYTHON_H

#include <stdbool.h>
#include <stddef.h>
#include <sys/types.h>

typedef struct PyObject PyObject;

typedef struct {
    const char *name;
    PyObject *(*function)(PyObject *self, PyObject *arguments);
    int flags;
    const char *doc;
} PyMethodDef;

enum { METH_VARARGS = 1, METH_NOARGS = 4, METH_O = 8, Py_DTSF_ADD_DOT_0 = 2 };

int PyArg_ParseTuple(PyObject *arguments, const char *format, ...);
PyObject *PyBool_FromLong(long truth);
int PyBytes_AsStringAndSize(PyObject *bytes, char **data, ssize_t *size);
PyObject *PyBytes_FromString(const char *text);
PyObject *PyBytes_FromStringAndSize(const char *text, ssize_t size);
PyObject *PyCFunction_NewEx(PyMethodDef *method, PyObject *self, PyObject *module);
int PyDict_DelItem(PyObject *dict, PyObject *key);
PyObject *PyDict_GetItem(PyObject *dict, PyObject *key);
PyObject *PyDict_New(void);
int PyDict_Next(PyObject *dict, ssize_t *position, PyObject **key, PyObject **value);
int PyDict_SetItem(PyObject *dict, PyObject *key, PyObject *value);
void PyErr_Clear(void);
void PyEval_RestoreThread(void *thread);
void *PyEval_SaveThread(void);
double PyFloat_AsDouble(PyObject *number);
PyObject *PyFloat_FromDouble(double number);
int PyList_Append(PyObject *list, PyObject *item);
PyObject *PyList_GetItem(PyObject *list, ssize_t index);
PyObject *PyList_New(ssize_t size);
ssize_t PyList_Size(PyObject *list);
long PyLong_AsLong(PyObject *number);
long long PyLong_AsLongLongAndOverflow(PyObject *number, int *overflow);
PyObject *PyLong_FromLong(long number);
void PyMem_Free(void *memory);
char *PyOS_double_to_string(double number, char format, int precision, int flags, int *kind);
PyObject *PyObject_CallFunctionObjArgs(PyObject *function, ...);
PyObject *PyObject_Type(PyObject *object);
PyObject *PyTuple_GetItem(PyObject *tuple, ssize_t index);
ssize_t PyTuple_Size(PyObject *tuple);
PyObject *PyUnicode_AsEncodedString(PyObject *text, const char *encoding, const char *errors);
const char *PyUnicode_AsUTF8AndSize(PyObject *text, ssize_t *size);
PyObject *PyUnicode_DecodeUTF8(const char *data, ssize_t size, const char *errors);
PyObject *PyUnicode_InternFromString(const char *text);
PyObject *Py_BuildValue(const char *format, ...);
void Py_DecRef(PyObject *object);
void Py_IncRef(PyObject *object);

/*
 * python_json.c handles the usual values. For any other it returns NULL, with no exception set,
 * and Python's json module takes over.
 */
void json_init(void);
/* `text` ends in a zero byte. `parse_float` makes the floats that may not keep their spelling. */
PyObject *json_decode(const char *text, PyObject *parse_float);
/* Only for a dict or a list. The text lasts until the next call. */
const char *json_encode(PyObject *value, size_t *length);

/* python_streams.c: `self` is the stream's descriptor, 1 or 2. */
PyObject *stream_write(PyObject *self, PyObject *bytes);
PyObject *stream_flush(PyObject *self, PyObject *unused);
void streams_flush(void);

#endif
