#include "base.h"

#include <errno.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <sys/mman.h>

#define SMALLEST_CAPACITY 256

bool refuse(manxflow_error *error, manxflow_status status, const char *format, ...)
{
    if (!error)
        return false;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(error->text, sizeof(error->text), format, arguments);
    va_end(arguments);
    error->status = status;
    return false;
}

bool prefix_error(manxflow_error *error, const char *format, ...)
{
    if (!error)
        return false;
    manxflow_error cause = *error;
    char place[sizeof(cause.text) / 2];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(place, sizeof(place), format, arguments);
    va_end(arguments);
    return refuse(error, cause.status, "%s: %s", place, cause.text);
}

bool no_memory(manxflow_error *error)
{
    return refuse(error, MANXFLOW_SYSTEM, "there is not enough memory");
}

bool buffer_reserve(struct buffer *buffer, size_t more)
{
    size_t needed = buffer->size + more;
    if (buffer->data && needed <= buffer->capacity)
        return true;
    size_t capacity = min(2 * buffer->capacity, buffer->limit);
    if (capacity < needed || capacity < SMALLEST_CAPACITY)
        capacity = needed + SMALLEST_CAPACITY;
    /* realloc could leave an unwiped copy in freed memory. */
    uint8_t *data = malloc(capacity + BUFFER_PADDING);
    if (!data) {
        buffer->status = MANXFLOW_SYSTEM;
        return false;
    }
    struct buffer old = *buffer;
    if (old.size)
        memcpy(data, old.data, old.size);
    buffer_free(&old);
    buffer->data = data;
    buffer->capacity = capacity;
    return true;
}

uint8_t *buffer_extend_slowly(struct buffer *buffer, size_t more)
{
    if (more > buffer->limit || buffer->size > buffer->limit - more) {
        buffer->status = MANXFLOW_TOO_LARGE;
        return NULL;
    }
    if (!buffer_reserve(buffer, more))
        return NULL;
    buffer->size += more;
    return buffer->data + buffer->size - more;
}

/* A large buffer's pages are dropped, as zeroing untouched ones would first fault them in. */
static void wipe(uint8_t *data, size_t size)
{
    enum { PAGE = 4096, LARGE = 4 << 20 };
    size_t head = -(uintptr_t)data % PAGE, pages = size < LARGE ? 0 : (size - head) / PAGE * PAGE;
    if (!pages || madvise(data + head, pages, MADV_DONTNEED)) {
        explicit_bzero(data, size);
        return;
    }
    explicit_bzero(data, head);
    explicit_bzero(data + head + pages, size - head - pages);
}

void buffer_free(struct buffer *buffer)
{
    if (buffer->data)
        wipe(buffer->data, buffer->capacity);
    free(buffer->data);
    *buffer = (struct buffer){.limit = buffer->limit};
}

void buffer_print(struct buffer *buffer, const char *format, ...)
{
    va_list arguments, again;
    va_start(arguments, format);
    va_copy(again, arguments);
    size_t size = (size_t)vsnprintf(NULL, 0, format, arguments);
    char *room = (char *)buffer_extend(buffer, size);
    /* The NUL after the text may land in the buffer's padding. */
    if (room)
        vsnprintf(room, size + 1, format, again);
    va_end(again);
    va_end(arguments);
}

bool buffer_read_file(struct buffer *buffer, const char *path, manxflow_error *error)
{
    FILE *file = fopen(path, "rbe");
    char part[4096];
    for (size_t size; file && !buffer->status && (size = fread(part, 1, sizeof(part), file));)
        buffer_add(buffer, part, size);
    bool is_read = file && !ferror(file);
    if (!is_read)
        refuse(error, MANXFLOW_SYSTEM, "cannot read %s: %m", path);
    if (file)
        fclose(file);
    if (is_read && buffer->status)
        return refuse(error, buffer->status, "%s is over %zu bytes", path, buffer->limit);
    return is_read;
}

bool buffer_check(const struct buffer *buffer, manxflow_error *error)
{
    if (buffer->status == MANXFLOW_SYSTEM)
        return no_memory(error);
    if (buffer->status || buffer->size > buffer->limit)
        return refuse(error, MANXFLOW_TOO_LARGE, "the output is over the limit of %zu bytes",
                      buffer->limit);
    return true;
}

const char *value_of(const char *word, const char *name)
{
    size_t size = strlen(name);
    return !strncmp(word, name, size) && word[size] == '=' ? word + size + 1 : NULL;
}

bool read_count(const char *name, const char *text, uint64_t low, uint64_t high, uint64_t *count,
                manxflow_error *error)
{
    static const char units[] = "KMG";
    char *end;
    errno = 0;
    uint64_t number = strtoull(text, &end, 10);
    const char *unit = *end ? strchr(units, *end & ~0x20) : NULL;
    int shift = unit && *unit ? 10 * (int)(unit - units + 1) : 0;
    bool is_number = *text >= '0' && *text <= '9' && !errno && !end[shift > 0];
    if (!is_number || number > high >> shift || number << shift < low)
        return refuse(error, MANXFLOW_INVALID,
                      "%s must be a whole number from %" PRIu64 " to %" PRIu64 ", not `%s`", name,
                      low, high, text);
    *count = number << shift;
    return true;
}

bool read_choice(const char *name, const char *text, const char *choices, unsigned *index,
                 manxflow_error *error)
{
    const char *choice = choices;
    for (*index = 0; *choice; ++*index) {
        size_t size = strcspn(choice, ",");
        if (size == strlen(text) && !strncmp(choice, text, size))
            return true;
        choice += size + strspn(choice + size, ", ");
    }
    return refuse(error, MANXFLOW_INVALID, "%s must be one of %s, not `%s`", name, choices, text);
}
