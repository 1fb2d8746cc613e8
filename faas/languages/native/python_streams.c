/*
 * Line buffers for Python's standard output and error. Whole lines leave at once, so a function
 * that is killed keeps its log. The interpreter's lock guards them.
 */
#include "python.h"

#include <errno.h>
#include <string.h>
#include <unistd.h>

static struct line {
    size_t length;
    char bytes[8192];
} lines[2];

/* A function may have closed the descriptor, and then loses only its log. */
static void write_all(int fd, const char *bytes, size_t length)
{
    while (length > 0) {
        ssize_t written = TEMP_FAILURE_RETRY(write(fd, bytes, length));
        if (written < 0)
            return;
        bytes += written;
        length -= (size_t)written;
    }
}

static void flush(int fd)
{
    struct line *line = &lines[fd - 1];
    write_all(fd, line->bytes, line->length);
    line->length = 0;
}

void streams_flush(void)
{
    flush(STDOUT_FILENO);
    flush(STDERR_FILENO);
}

PyObject *stream_flush(PyObject *self, PyObject *unused)
{
    (void)unused;
    flush((int)PyLong_AsLong(self));
    return Py_BuildValue("");
}

PyObject *stream_write(PyObject *self, PyObject *bytes)
{
    int fd = (int)PyLong_AsLong(self);
    struct line *line = &lines[fd - 1];
    char *data;
    ssize_t size;
    if (PyBytes_AsStringAndSize(bytes, &data, &size) != 0)
        return NULL;
    if (line->length + (size_t)size > sizeof line->bytes) {
        flush(fd);
        write_all(fd, data, (size_t)size);
    } else {
        memcpy(line->bytes + line->length, data, (size_t)size);
        line->length += (size_t)size;
        if (memchr(data, '\n', (size_t)size) != NULL)
            flush(fd);
    }
    return PyLong_FromLong(size);
}
