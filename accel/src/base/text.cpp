#include "text.h"

#include <charconv>
#include <simdjson.h>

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

size_t format_real(double number, bool is_float, char *digits)
{
    auto written = is_float ? std::to_chars(digits, digits + 32, static_cast<float>(number))
                            : std::to_chars(digits, digits + 32, number);
    return static_cast<size_t>(written.ptr - digits);
}

template <typename Number> static bool read_entire(span text, Number &number)
{
    const char *start = reinterpret_cast<const char *>(text.data);
    auto [end, code] = std::from_chars(start, start + text.size, number);
    return code == std::errc() && end == start + text.size;
}

bool number_read(span text, manxflow_value *number)
{
    *number = {};
    number->kind = read_entire(text, number->integer)   ? MANXFLOW_INT
                   : read_entire(text, number->natural) ? MANXFLOW_UINT
                   : read_entire(text, number->real)    ? MANXFLOW_REAL
                                                        : MANXFLOW_ABSENT;
    return number->kind;
}
