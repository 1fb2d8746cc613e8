/* Base64. It reads what JSON's users write: either alphabet, any padding, and line breaks. */
#include <openssl/evp.h>

#include "message.h"

void base64_add(struct buffer *out, struct span data)
{
    /* The NUL that OpenSSL adds may land in the padding. */
    uint8_t *room = buffer_extend(out, (data.size + 2) / 3 * 4);
    if (room && data.size)
        EVP_EncodeBlock(room, data.data, (int)data.size);
}

static int digit_value(uint8_t digit)
{
    if (digit >= 'A' && digit <= 'Z')
        return digit - 'A';
    if (digit >= 'a' && digit <= 'z')
        return digit - 'a' + 26;
    if (digit >= '0' && digit <= '9')
        return digit - '0' + 52;
    return digit == '+' || digit == '-' ? 62 : digit == '/' || digit == '_' ? 63 : -1;
}

bool base64_read(struct span text, struct buffer *out, manxflow_error *error)
{
    if (!buffer_reserve(out, text.size / 4 * 3 + 2))
        return no_memory(error);
    uint32_t pending = 0, bits = 0;
    bool has_ended = false;
    for (size_t i = 0; i < text.size; i++) {
        uint8_t digit = text.data[i];
        int value = digit_value(digit);
        has_ended |= digit == '=';
        if (digit == '=' || digit == '\n' || digit == '\r' || digit == ' ')
            continue;
        if (value < 0 || has_ended)
            return refuse(error, MANXFLOW_CORRUPT, "it is not base64, at byte %zu", i);
        pending = (pending & 0xff) << 6 | (uint32_t)value;
        if ((bits += 6) >= 8)
            out->data[out->size++] = (uint8_t)(pending >> (bits -= 8));
    }
    return bits < 6 || refuse(error, MANXFLOW_CORRUPT, "the base64 is truncated");
}
