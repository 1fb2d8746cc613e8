/*
 * Notes which of an action's files, and which variables, a shared import looks for (through
 * LD_PRELOAD). The import has none of them, so it cannot serve an action that does. Each wrapper
 * passes its arguments on unchanged.
 */
#undef _FORTIFY_SOURCE
#include "ring.h"

#include <dirent.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

/* Each note is one of these, a name, and a zero byte. manx_handler/lookups.py reads them. */
enum { FILE_NOTE = 'f', LISTING_NOTE = 'l', VARIABLE_NOTE = 'v' };

/* Null while nothing is noted. */
static char *_Atomic notes;
static size_t room;
static atomic_size_t used;
static const char *action_folder;

/* A null `buffer` stops noting. Returns the size of the last notes, which may not have fitted. */
EXPORTED size_t manx_note_lookups(char *buffer, size_t size, const char *folder)
{
    notes = NULL;
    size_t needed = atomic_exchange(&used, 0);
    if (buffer != NULL) {
        room = size;
        action_folder = folder;
        notes = buffer;
    }
    return needed;
}

static void note(char kind, const char *name)
{
    char *buffer = notes;
    if (buffer == NULL)
        return;
    size_t size = strlen(name) + 2;
    size_t start = atomic_fetch_add(&used, size);
    if (start + size <= room) {
        buffer[start] = kind;
        strcpy(buffer + start + 1, name);
    }
}

static void note_path(char kind, int folder, const char *path)
{
    if (notes == NULL || path == NULL)
        return;
    bool is_relative = path[0] != '/' && folder == AT_FDCWD;
    if (is_relative || strncmp(path, action_folder, strlen(action_folder)) == 0)
        note(kind, path);
}

#define CALL_REAL(type, name, parameters, arguments)                                               \
    static type(*_Atomic real) parameters;                                                         \
    if (real == NULL)                                                                              \
        real = dlsym(RTLD_NEXT, #name);                                                            \
    return real arguments

#define WRAP(kind, folder, type, name, parameters, arguments)                                      \
    EXPORTED type name parameters                                                                  \
    {                                                                                              \
        note_path(kind, folder, path);                                                             \
        CALL_REAL(type, name, parameters, arguments);                                              \
    }

/* These take a mode only if they make a file. */
#define WRAP_OPEN(folder, name, parameters, arguments)                                             \
    EXPORTED int name parameters                                                                   \
    {                                                                                              \
        va_list rest;                                                                              \
        va_start(rest, flags);                                                                     \
        bool makes_file = flags & O_CREAT || (flags & O_TMPFILE) == O_TMPFILE;                     \
        mode_t mode = makes_file ? va_arg(rest, mode_t) : 0;                                       \
        va_end(rest);                                                                              \
        note_path(FILE_NOTE, folder, path);                                                        \
        CALL_REAL(int, name, parameters, arguments);                                               \
    }

/* clang-format off */
WRAP_OPEN(AT_FDCWD, open, (const char *path, int flags, ...), (path, flags, mode))
WRAP_OPEN(AT_FDCWD, open64, (const char *path, int flags, ...), (path, flags, mode))
WRAP_OPEN(fd, openat, (int fd, const char *path, int flags, ...), (fd, path, flags, mode))
WRAP_OPEN(fd, openat64, (int fd, const char *path, int flags, ...), (fd, path, flags, mode))
WRAP(FILE_NOTE, AT_FDCWD, FILE *, fopen, (const char *path, const char *mode), (path, mode))
WRAP(FILE_NOTE, AT_FDCWD, FILE *, fopen64, (const char *path, const char *mode), (path, mode))
WRAP(FILE_NOTE, AT_FDCWD, int, access, (const char *path, int mode), (path, mode))
WRAP(FILE_NOTE, AT_FDCWD, int, stat, (const char *path, struct stat *found), (path, found))
WRAP(FILE_NOTE, AT_FDCWD, int, stat64, (const char *path, struct stat64 *found), (path, found))
WRAP(FILE_NOTE, AT_FDCWD, int, lstat, (const char *path, struct stat *found), (path, found))
WRAP(FILE_NOTE, AT_FDCWD, int, lstat64, (const char *path, struct stat64 *found), (path, found))
/* An interpreter that was built for glibc 2.32 or earlier calls this for stat. */
WRAP(FILE_NOTE, AT_FDCWD, int, __xstat64, (int version, const char *path, struct stat64 *found),
     (version, path, found))
WRAP(LISTING_NOTE, AT_FDCWD, DIR *, opendir, (const char *path), (path))
/* clang-format on */

/* It does the work itself, because allocators call it before dlsym can be used. */
EXPORTED char *getenv(const char *name)
{
    note(VARIABLE_NOTE, name);
    size_t length = strlen(name);
    for (char **entry = environ; length > 0 && entry != NULL && *entry != NULL; entry++)
        if (strncmp(*entry, name, length) == 0 && (*entry)[length] == '=')
            return *entry + length + 1;
    return NULL;
}
