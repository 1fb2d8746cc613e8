/* Checks of UTF-8, and conversions of numbers that ignore the C library's locale. */
#pragma once

#include "base.h"

__BEGIN_DECLS
bool is_utf8(struct span text);
/* The shortest digits that read back as the same number. `digits` has 32 bytes. */
size_t format_real(double number, bool is_float, char *digits);
/* Reads text that is wholly a number. */
bool number_read(struct span text, manxflow_value *number);
__END_DECLS
