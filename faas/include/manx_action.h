/*
 * A native action, of the kind native:1, is a shared library that exports these functions with C
 * linkage. docs/reference/runtimes.md has examples.
 */
#ifndef MANX_ACTION_H
#define MANX_ACTION_H

#ifdef __cplusplus
extern "C" {
#endif

/*
 * Runs for each invocation, one at a time in each process. `parameters` is a JSON object in UTF-8,
 * valid until the function returns. The result is a JSON object or array, or NULL for {}. It stays
 * the library's: Manx copies it before the next call and never frees it. It may be `parameters`.
 */
__attribute__((visibility("default"))) const char *manx_main(const char *parameters);

/* Optional. Runs once, before handlers are forked. Returns NULL, or why the action cannot run. */
__attribute__((visibility("default"))) const char *manx_init(void);

#ifdef __cplusplus
}
#endif

#endif
