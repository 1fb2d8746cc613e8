// JSON to messages, on simdjson.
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

// A Bloom filter on one map's keys. For most maps it shows, in one pass, that no key repeats.
struct key_filter {
    uint64_t seen[2] = {};
    bool may_repeat = false;

    // `key` is a size of 32 bits, that many bytes, and a zero. It hashes the size and both ends.
    void add(const uint8_t *key)
    {
        uint32_t size = load32(key);
        uint32_t hash = (load32(key + size) + size) * 0x9e3779b1u;
        unsigned first = hash >> 26, second = ((hash >> 20) + key[4]) & 63;
        if (__builtin_expect(seen[0] >> first & 1, 0))
            may_repeat |= seen[1] >> second & 1;
        seen[0] |= uint64_t{1} << first;
        seen[1] |= uint64_t{1} << second;
    }
};

// Copies simdjson's tape, whose format it documents, into room that is known to be enough.
class tape_copier
{
  public:
    // It goes by value, so that it stays in registers while the message is written.
    struct cursor {
        const uint64_t *word;
        uint8_t *out; // Null if the text nests too deep, or memory has run out.
    };

    static const unsigned TYPE_SHIFT = 56;
    static const uint64_t PAYLOAD = (uint64_t{1} << TYPE_SHIFT) - 1;

    const uint8_t *const strings;
    bool is_out_of_memory = false;

    __attribute__((always_inline)) cursor copy_value(cursor at, unsigned depth)
    {
        auto [word, out] = at;
        char type = static_cast<char>(*word >> TYPE_SHIFT);
        if (type == '"') {
            *out = MANXFLOW_TEXT;
            return copy_string({word, out + 1});
        }
        if (type == '{' || type == '[') {
            if (depth == MAX_DEPTH)
                return {word, nullptr};
            return type == '{' ? copy_items<true>(at, depth + 1) : copy_items<false>(at, depth + 1);
        }
        if (type == 'l' || type == 'u' || type == 'd') {
            *out = type == 'l' ? MANXFLOW_INT : type == 'u' ? MANXFLOW_UINT : MANXFLOW_REAL;
            memcpy(out + 1, word + 1, sizeof(*word));
            return {word + 2, out + 1 + sizeof(*word)};
        }
        out[0] = type == 'n' ? MANXFLOW_NULL : MANXFLOW_BOOL;
        out[1] = type == 't';
        return {word + 1, out + (type == 'n' ? 1 : 2)};
    }

  private:
    // The tape and a message both store a size and then the bytes. Padding allows a fixed copy.
    cursor copy_string(cursor at) const
    {
        const size_t SHORT = 32;
        const uint8_t *from = strings + (*at.word & PAYLOAD);
        size_t size = 4 + load32(from);
        memcpy(at.out, from, SHORT);
        if (size > SHORT)
            memcpy(at.out + SHORT, from + SHORT, size - SHORT);
        return {at.word + 1, at.out + size};
    }

    template <bool is_map> cursor copy_items(cursor at, unsigned depth)
    {
        uint8_t *start = at.out;
        key_filter keys;
        for (at = {at.word + 1, start + SIZED_HEAD};
             *at.word >> TYPE_SHIFT != (is_map ? '}' : ']');) {
            if (is_map) {
                keys.add(strings + (*at.word & PAYLOAD));
                at = copy_string(at);
            }
            if (!(at = copy_value(at, depth)).out)
                return at;
        }
        if (keys.may_repeat && !(at.out = map_keep_last(start + SIZED_HEAD, at.out))) {
            is_out_of_memory = true;
            return at;
        }
        *start = is_map ? MANXFLOW_MAP : MANXFLOW_LIST;
        store32(start + 1, static_cast<uint32_t>(at.out - start - SIZED_HEAD));
        return {at.word + 1, at.out};
    }
};

static simdjson::error_code add_document(const simdjson::dom::document &document, size_t text_size,
                                         buffer *out)
{
    // The tape starts with its length. A word makes at most a kind and a size, besides its text.
    const uint64_t *tape = document.tape.get();
    if (!buffer_reserve(out, SIZED_HEAD * (*tape & tape_copier::PAYLOAD) + text_size))
        return simdjson::MEMALLOC;
    tape_copier copier{document.string_buf.get()};
    uint8_t *end = copier.copy_value({tape + 1, out->data + out->size}, 0).out;
    if (!end)
        return copier.is_out_of_memory ? simdjson::MEMALLOC : simdjson::DEPTH_ERROR;
    out->size = static_cast<size_t>(end - out->data);
    return simdjson::SUCCESS;
}

bool json_read(json_reader *reader, span text, buffer *out, manxflow_error *error)
{
    if (text.size >= 3 && !memcmp(text.data, "\xef\xbb\xbf", 3))
        text = span_after(text, 3);
    // simdjson frees its old buffers when it grows, so they must be wiped first.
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
