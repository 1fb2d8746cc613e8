/*
 * JSON straight to and from Python's objects, for the usual values. The server has checked every
 * payload, so the decoder only has to stay within its text. Both give what the json module would.
 */
#include "python.h"

#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum {
    MAX_DEPTH = 256,
    /* As EXACT_CHARS in codec.py. */
    EXACT_FLOAT_CHARS = 15,
    MAX_INTEGER_DIGITS = 18,
    CACHED_KEYS = 256,
    MAX_CACHED_KEY_BYTES = 23,
    MAX_KEPT_BYTES = 1 << 18,
};

static const double powers_of_ten[] = {1,   1e1, 1e2,  1e3,  1e4,  1e5,  1e6,  1e7,
                                       1e8, 1e9, 1e10, 1e11, 1e12, 1e13, 1e14, 1e15};
/* JSON's short escapes, and what each stands for. */
static const char escapes[] = "\"\\bfnrt/", escaped[] = "\"\\\b\f\n\r\t/";

static PyObject *none, *truth, *falsehood;
static PyObject *dict_type, *list_type, *tuple_type, *str_type, *int_type, *float_type;

/* Keys repeat, and one that is reused brings its hash with it. */
static struct cached_key {
    PyObject *object;
    uint8_t length;
    char bytes[MAX_CACHED_KEY_BYTES];
} keys[CACHED_KEYS];

/* The encoder's text, or a string that the decoder is unescaping. */
static struct {
    char *bytes;
    size_t length, capacity;
} out;

static bool reserve(size_t more)
{
    if (out.capacity - out.length >= more)
        return true;
    size_t capacity = 2 * (out.length + more);
    char *bytes = realloc(out.bytes, capacity);
    if (bytes != NULL) {
        out.bytes = bytes;
        out.capacity = capacity;
    }
    return bytes != NULL;
}

static bool put(const char *bytes, size_t length)
{
    if (!reserve(length + 1))
        return false;
    memcpy(out.bytes + out.length, bytes, length);
    out.length += length;
    return true;
}

static PyObject *type_of(PyObject *object)
{
    PyObject *type = PyObject_Type(object);
    Py_DecRef(type);
    return type;
}

static PyObject *shared(PyObject *object)
{
    Py_IncRef(object);
    return object;
}

void json_init(void)
{
    none = Py_BuildValue("");
    truth = PyBool_FromLong(1);
    falsehood = PyBool_FromLong(0);
    PyObject *samples = Py_BuildValue("{}[]()sid", "", 0, 0.0);
    PyObject **types[] = {&dict_type, &list_type, &tuple_type, &str_type, &int_type, &float_type};
    for (ssize_t i = 0; i < PyTuple_Size(samples); i++)
        *types[i] = type_of(PyTuple_GetItem(samples, i));
    Py_DecRef(samples);
}

struct decoder {
    const char *at;
    PyObject *parse_float;
};

/* Skips white space, and the separators too, since the text is known to be sound. */
static char peek(struct decoder *decoder)
{
    for (;; decoder->at++) {
        char next = *decoder->at;
        if (next != ',' && next != ':' && (next == '\0' || (unsigned char)next > ' '))
            return next;
    }
}

/* The value of the \uXXXX at `at`, or -1. */
static long code_unit(const char *at)
{
    char digits[5] = {0};
    if (strncmp(at, "\\u", 2) != 0 || strnlen(at, 6) < 6)
        return -1;
    return strtol(memcpy(digits, at + 2, 4), NULL, 16);
}

/* Appends what the escape at `at` stands for, and returns its end. */
static const char *unescape(const char *at)
{
    const char *simple = at[1] == '\0' ? NULL : strchr(escapes, at[1]);
    if (simple != NULL)
        return put(&escaped[simple - escapes], 1) ? at + 2 : NULL;
    long code = code_unit(at), low = code >> 10 == 0x36 ? code_unit(at + 6) : -1;
    if (code < 0)
        return NULL;
    if (low >> 10 == 0x37) {
        code = 0x10000 + ((code & 0x3ff) << 10 | (low & 0x3ff));
        at += 6;
    }
    size_t length = code < 0x80 ? 1 : code < 0x800 ? 2 : code < 0x10000 ? 3 : 4;
    char utf8[4];
    for (size_t i = length - 1; i > 0; i--, code >>= 6)
        utf8[i] = (char)(0x80 | (code & 0x3f));
    utf8[0] = (char)(length == 1 ? code : (0xff00 >> length) | code);
    return put(utf8, length) ? at + 6 : NULL;
}

static PyObject *decode_string(struct decoder *decoder, bool is_key)
{
    const char *start = decoder->at + 1, *at = start;
    uint32_t hash = 0;
    while (at - start <= MAX_CACHED_KEY_BYTES && *at != '"' && *at != '\\' && *at != '\0')
        hash = hash * 31 + (unsigned char)*at++;
    if (*at != '"')
        at += strcspn(at, "\"\\");
    size_t length = (size_t)(at - start);
    if (*at == '"') {
        decoder->at = at + 1;
        if (!is_key || length > MAX_CACHED_KEY_BYTES)
            return PyUnicode_DecodeUTF8(start, (ssize_t)length, NULL);
        struct cached_key *key = &keys[hash % CACHED_KEYS];
        if (key->object == NULL || key->length != length ||
            memcmp(key->bytes, start, length) != 0) {
            Py_DecRef(key->object);
            key->object = PyUnicode_DecodeUTF8(start, (ssize_t)length, NULL);
            key->length = (uint8_t)length;
            memcpy(key->bytes, start, length);
        }
        return shared(key->object);
    }
    for (out.length = 0; put(start, (size_t)(at - start)) && *at != '\0';) {
        if (*at == '"') {
            decoder->at = at + 1;
            return PyUnicode_DecodeUTF8(out.bytes, (ssize_t)out.length, "surrogatepass");
        }
        if ((start = unescape(at)) == NULL)
            break;
        at = start + strcspn(start, "\"\\");
    }
    return NULL;
}

static PyObject *decode_number(struct decoder *decoder)
{
    const char *start = decoder->at, *first = start + (*start == '-'), *at = first, *point = NULL;
    uint64_t digits = 0;
    for (; (*at >= '0' && *at <= '9') || *at == '.'; at++) {
        if (*at == '.')
            point = at;
        else
            digits = digits * 10 + (uint64_t)(*at - '0');
    }
    bool has_exponent = *at == 'e' || *at == 'E';
    decoder->at = has_exponent ? at + strspn(at, "eE+-0123456789") : at;
    if (point == NULL && !has_exponent) {
        bool fits = at > first && at - first <= MAX_INTEGER_DIGITS;
        return fits ? PyLong_FromLong(first > start ? -(long)digits : (long)digits) : NULL;
    }
    /* Both operands are exact, so their quotient is the nearest double. */
    if (!has_exponent && at - start <= EXACT_FLOAT_CHARS && (digits > 0 || at - point == 2)) {
        double magnitude = (double)digits / powers_of_ten[at - point - 1];
        return PyFloat_FromDouble(first > start ? -magnitude : magnitude);
    }
    PyObject *text = PyUnicode_DecodeUTF8(start, decoder->at - start, NULL);
    PyObject *number =
        text == NULL ? NULL : PyObject_CallFunctionObjArgs(decoder->parse_float, text, NULL);
    Py_DecRef(text);
    return number;
}

static PyObject *decode_word(struct decoder *decoder, const char *word, PyObject *value)
{
    if (strncmp(decoder->at, word, strlen(word)) != 0)
        return NULL;
    decoder->at += strlen(word);
    return shared(value);
}

static PyObject *decode(struct decoder *decoder, int depth);

static PyObject *decode_container(struct decoder *decoder, int depth)
{
    bool is_dict = *decoder->at++ == '{';
    PyObject *whole = depth > MAX_DEPTH ? NULL : is_dict ? PyDict_New() : PyList_New(0);
    while (whole != NULL && peek(decoder) != (is_dict ? '}' : ']')) {
        PyObject *key = is_dict && *decoder->at == '"' ? decode_string(decoder, true) : NULL;
        PyObject *value = is_dict && key == NULL ? NULL : decode(decoder, depth + 1);
        if (value == NULL ||
            (is_dict ? PyDict_SetItem(whole, key, value) : PyList_Append(whole, value)) != 0) {
            Py_DecRef(whole);
            whole = NULL;
        }
        Py_DecRef(key);
        Py_DecRef(value);
    }
    decoder->at += whole != NULL;
    return whole;
}

static PyObject *decode(struct decoder *decoder, int depth)
{
    switch (peek(decoder)) {
    case '{':
    case '[':
        return decode_container(decoder, depth);
    case '"':
        return decode_string(decoder, false);
    case 't':
        return decode_word(decoder, "true", truth);
    case 'f':
        return decode_word(decoder, "false", falsehood);
    case 'n':
        return decode_word(decoder, "null", none);
    default:
        return decode_number(decoder);
    }
}

PyObject *json_decode(const char *text, PyObject *parse_float)
{
    PyObject *value = decode(&(struct decoder){text, parse_float}, 0);
    if (value == NULL)
        PyErr_Clear();
    return value;
}

static bool encode_string(PyObject *text)
{
    ssize_t size;
    const char *start = PyUnicode_AsUTF8AndSize(text, &size);
    if (start == NULL || !put("\"", 1))
        return false;
    for (const char *at = start, *end = start + size;; start = ++at) {
        while (at < end && (unsigned char)*at >= ' ' && *at != '"' && *at != '\\')
            at++;
        if (!put(start, (size_t)(at - start)))
            return false;
        if (at == end)
            return put("\"", 1);
        const char *simple = *at == '\0' ? NULL : strchr(escaped, *at);
        char escape[] = {
            '\\', 'u', '0', '0', (char)('0' + (*at >> 4)), "0123456789abcdef"[*at & 15]};
        if (simple != NULL)
            escape[1] = escapes[simple - escaped];
        if (!put(escape, simple != NULL ? 2 : sizeof escape))
            return false;
    }
}

/* Writes `digits` with a point before the last `decimals` of them. */
static bool encode_decimal(bool is_negative, uint64_t digits, int decimals)
{
    char text[32], *end = text + sizeof text, *at = end;
    for (int written = 1; digits > 0 || written <= decimals + 1; written++, digits /= 10) {
        *--at = (char)('0' + digits % 10);
        if (written == decimals)
            *--at = '.';
    }
    if (is_negative)
        *--at = '-';
    return put(at, (size_t)(end - at));
}

static bool encode_float(double number)
{
    /* Only one decimal of at most 15 digits can round to a double, so that one is its repr. */
    double magnitude = fabs(number);
    for (int decimals = 1; decimals <= 6 && magnitude >= 1e-4 && magnitude < 1e9; decimals++) {
        uint64_t digits = (uint64_t)(magnitude * powers_of_ten[decimals] + 0.5);
        if ((double)digits / powers_of_ten[decimals] == magnitude)
            return encode_decimal(number < 0, digits, decimals);
    }
    char *text =
        isfinite(number) ? PyOS_double_to_string(number, 'r', 0, Py_DTSF_ADD_DOT_0, NULL) : NULL;
    bool is_written = text != NULL && put(text, strlen(text));
    PyMem_Free(text);
    return is_written;
}

/* No Python code runs here, so nothing can change a container meanwhile. */
static bool encode(PyObject *value, int depth)
{
    PyObject *type = type_of(value), *key, *item;
    if (type == str_type)
        return encode_string(value);
    if (type == int_type) {
        int overflow;
        long long number = PyLong_AsLongLongAndOverflow(value, &overflow);
        uint64_t magnitude = number < 0 ? -(uint64_t)number : (uint64_t)number;
        return !overflow && encode_decimal(number < 0, magnitude, 0);
    }
    if (type == float_type)
        return encode_float(PyFloat_AsDouble(value));
    if (value == none || value == truth || value == falsehood)
        return value == falsehood ? put("false", 5) : put(value == none ? "null" : "true", 4);
    bool is_written = depth <= MAX_DEPTH;
    if (type == dict_type) {
        const char *before = "{";
        for (ssize_t at = 0; is_written && PyDict_Next(value, &at, &key, &item); before = ",")
            is_written = type_of(key) == str_type && put(before, 1) && encode_string(key) &&
                         put(":", 1) && encode(item, depth + 1);
        return is_written && (*before == '{' ? put("{}", 2) : put("}", 1));
    }
    if (type != list_type && type != tuple_type)
        return false;
    ssize_t size = type == list_type ? PyList_Size(value) : PyTuple_Size(value);
    for (ssize_t at = 0; is_written && at < size; at++) {
        item = type == list_type ? PyList_GetItem(value, at) : PyTuple_GetItem(value, at);
        is_written = put(at == 0 ? "[" : ",", 1) && encode(item, depth + 1);
    }
    return is_written && (size == 0 ? put("[]", 2) : put("]", 1));
}

const char *json_encode(PyObject *value, size_t *length)
{
    if (type_of(value) != dict_type && type_of(value) != list_type)
        return NULL;
    if (out.capacity > MAX_KEPT_BYTES && out.length < MAX_KEPT_BYTES / 4) {
        free(out.bytes);
        out.bytes = NULL;
        out.capacity = 0;
    }
    out.length = 0;
    if (!encode(value, 0)) {
        PyErr_Clear();
        return NULL;
    }
    *length = out.length;
    return out.bytes;
}
