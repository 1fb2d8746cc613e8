// JSON to messages, on simdjson, and the conversions of text that C's library does by locale.
#include <charconv>
#include <new>
#include <simdjson.h>

#include "message.h"

static_assert(BUFFER_PADDING >= simdjson::SIMDJSON_PADDING);

struct json_reader {
    simdjson::dom::parser parser;
    simdjson::dom::document document;
    size_t longest = 0;
};

// A thread keeps its reader, so one large text must not leave it large.
static const size_t KEPT_CAPACITY = 1 << 20;

static void wipe(json_reader *reader)
{
    // These are the most that simdjson writes for a text of this size.
    size_t longest = std::min(reader->longest, reader->document.capacity());
    if (longest) {
        explicit_bzero(reader->document.tape.get(), (longest + 3) * sizeof(uint64_t));
        explicit_bzero(reader->document.string_buf.get(), 5 * longest / 3 + BUFFER_PADDING);
    }
    reader->longest = 0;
}

json_reader *json_reader_new()
{
    return new (std::nothrow) json_reader;
}

void json_reader_free(json_reader *reader)
{
    if (reader)
        wipe(reader);
    delete reader;
}

// Copies simdjson's tape, whose format it documents, into room that is known to be enough.
class tape_copier
{
  public:
    explicit tape_copier(const simdjson::dom::document &document)
        : word(document.tape.get() + 1), strings(document.string_buf.get())
    {
    }

    // A word of the tape makes at most a kind and a size, besides the text of its string.
    size_t most_bytes(size_t text_size) const
    {
        return SIZED_HEAD * (word[-1] & PAYLOAD) + text_size;
    }

    // Returns the end of what it wrote, or null if it nests too deep.
    __attribute__((always_inline)) uint8_t *copy_value(uint8_t *out, unsigned depth)
    {
        char type = static_cast<char>(*word >> TYPE_SHIFT);
        if (type == '"') {
            *out = MANXFLOW_TEXT;
            return copy_string(out + 1);
        }
        word++;
        if (type == '{' || type == '[')
            return depth == MAX_DEPTH ? nullptr : copy_items(out, type == '{', depth + 1);
        if (type == 'l' || type == 'u' || type == 'd') {
            *out = type == 'l' ? MANXFLOW_INT : type == 'u' ? MANXFLOW_UINT : MANXFLOW_REAL;
            memcpy(out + 1, word++, sizeof(*word));
            return out + 1 + sizeof(*word);
        }
        out[0] = type == 'n' ? MANXFLOW_NULL : MANXFLOW_BOOL;
        out[1] = type == 't';
        return out + (type == 'n' ? 1 : 2);
    }

  private:
    static const unsigned TYPE_SHIFT = 56;
    static const uint64_t PAYLOAD = (uint64_t{1} << TYPE_SHIFT) - 1;

    // Both keep a string as its size and its bytes, and both are padded.
    uint8_t *copy_string(uint8_t *out)
    {
        const size_t SHORT = 32;
        const uint8_t *from = strings + (*word++ & PAYLOAD);
        size_t size = 4 + load32(from);
        memcpy(out, from, SHORT);
        if (size > SHORT)
            memcpy(out + SHORT, from + SHORT, size - SHORT);
        return out + size;
    }

    uint8_t *copy_items(uint8_t *start, bool is_map, unsigned depth)
    {
        uint8_t *out = start + SIZED_HEAD;
        while (out && *word >> TYPE_SHIFT != (is_map ? '}' : ']'))
            out = copy_value(is_map ? copy_string(out) : out, depth);
        word++;
        *start = is_map ? MANXFLOW_MAP : MANXFLOW_LIST;
        store32(start + 1, out ? static_cast<uint32_t>(out - start - SIZED_HEAD) : 0);
        return out;
    }

    const uint64_t *word;
    const uint8_t *strings;
};

static simdjson::error_code add_document(const simdjson::dom::document &document, size_t text_size,
                                         buffer *out)
{
    tape_copier copier(document);
    if (!buffer_reserve(out, copier.most_bytes(text_size)))
        return simdjson::MEMALLOC;
    uint8_t *end = copier.copy_value(out->data + out->size, 0);
    if (end)
        out->size = static_cast<size_t>(end - out->data);
    return end ? simdjson::SUCCESS : simdjson::DEPTH_ERROR;
}

bool json_read(json_reader *reader, span text, buffer *out, manxflow_error *error)
{
    if (text.size >= 3 && !memcmp(text.data, "\xef\xbb\xbf", 3))
        text = span_after(text, 3);
    // Growing frees the old copy.
    if (text.size > reader->document.capacity())
        wipe(reader);
    reader->longest = std::max(reader->longest, text.size);
    auto code =
        reader->parser.parse_into_document(reader->document, text.data, text.size, false).error();
    if (!code)
        code = add_document(reader->document, text.size, out);
    if (text.size > KEPT_CAPACITY) {
        wipe(reader);
        *reader = json_reader();
    }
    if (code == simdjson::MEMALLOC)
        return no_memory(error);
    if (code == simdjson::DEPTH_ERROR)
        return refuse(error, MANXFLOW_TOO_LARGE, "the JSON nests over %d deep", MAX_DEPTH);
    return !code ||
           refuse(error, MANXFLOW_CORRUPT, "it is not JSON: %s", simdjson::error_message(code));
}

bool is_utf8(span text)
{
    // Most text is short and ASCII, for which the call costs more than the check.
    if (text.size <= 32) {
        uint8_t bits = 0;
        for (size_t i = 0; i < text.size; i++)
            bits |= text.data[i];
        if (bits < 0x80)
            return true;
    }
    return simdjson::validate_utf8(reinterpret_cast<const char *>(text.data), text.size);
}

size_t real_digits(double number, bool is_float, char *digits)
{
    auto written = is_float ? std::to_chars(digits, digits + 32, static_cast<float>(number))
                            : std::to_chars(digits, digits + 32, number);
    return static_cast<size_t>(written.ptr - digits);
}

template <typename Number> static bool read_wholly(span text, Number &number)
{
    const char *start = reinterpret_cast<const char *>(text.data);
    auto [end, code] = std::from_chars(start, start + text.size, number);
    return code == std::errc() && end == start + text.size;
}

bool number_read(span text, manxflow_value *number)
{
    *number = {};
    number->kind = read_wholly(text, number->integer)   ? MANXFLOW_INT
                   : read_wholly(text, number->natural) ? MANXFLOW_UINT
                   : read_wholly(text, number->real)    ? MANXFLOW_REAL
                                                        : MANXFLOW_ABSENT;
    return number->kind;
}
