/* What idxd would do for the emulated DSA: its files, write(), and a portal that traps. */
#undef _FORTIFY_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <stdarg.h>
#include <sys/mman.h>
#include <ucontext.h>
#include <unistd.h>

#include "fake_dsa.h"
#include "support.h"

#define REAL(name) ((typeof(&name))dlsym(RTLD_NEXT, #name))
#define MOVED(path) moved(path, (char[PATH_MAX]){0})
#define ZERO_FLAG 0x40

static struct queue_settings queue;
static int queue_file = -1;
static pid_t owner;
static char *portal;

static const char *moved(const char *path, char *place)
{
    if (strncmp(path, "/sys/bus/dsa", 12) && strncmp(path, "/dev/dsa", 8))
        return path;
    snprintf(place, PATH_MAX, "%s%s", getenv("FAKE_DSA"), path);
    return place;
}

int access(const char *path, int mode)
{
    return REAL(access)(MOVED(path), mode);
}

char *realpath(const char *path, char *resolved)
{
    return REAL(realpath)(MOVED(path), resolved);
}

int scandir(const char *path, struct dirent ***list, int (*filter)(const struct dirent *),
            int (*order)(const struct dirent **, const struct dirent **))
{
    return REAL(scandir)(MOVED(path), list, filter, order);
}

/* The device's file has the queue's settings, as a test wrote them. */
static void open_queue(int file)
{
    char text[64] = "", mode[16];
    int blocks;
    EXPECT(read(file, text, sizeof(text) - 1) > 0 && sscanf(text, "%15s %d %zu %zu", mode, &blocks,
                                                            &queue.size, &queue.max_transfer) == 4,
           "%s", text);
    queue.is_dedicated = !strcmp(mode, "dedicated");
    queue.blocks_on_fault = blocks;
    queue_file = file;
    owner = getpid();
    device_start(queue);
}

int open(const char *path, int flags, ...)
{
    va_list rest;
    va_start(rest, flags);
    int mode = va_arg(rest, int);
    va_end(rest);
    bool is_queue = !strncmp(path, "/dev/dsa/wq", 11);
    /* A child has its parent's descriptor, which keeps a dedicated queue taken. */
    if (is_queue && queue_file >= 0 && queue.is_dedicated) {
        errno = EBUSY;
        return -1;
    }
    int file = REAL(open)(MOVED(path), flags, mode);
    if (is_queue && file >= 0)
        open_queue(file);
    return file;
}

int close(int file)
{
    if (file == queue_file) {
        queue_file = -1;
        if (owner == getpid())
            device_stop();
    }
    return REAL(close)(file);
}

ssize_t write(int file, const void *data, size_t size)
{
    if (file != queue_file)
        return REAL(write)(file, data, size);
    EXPECT(owner == getpid(), "a child wrote to its parent's queue");
    EXPECT(size == sizeof(struct dsa_hw_desc), "%zu", size);
    errno = EAGAIN;
    return device_accept(data) ? (ssize_t)size : -1;
}

/* MOVDIR64B is 66 0F 38 F8, and ENQCMD is F2 0F 38 F8, each with perhaps a REX after its prefix. */
static void emulate(int signal_number, siginfo_t *info, void *context)
{
    static const int numbered[] = {REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP,
                                   REG_RSI, REG_RDI, REG_R8,  REG_R9,  REG_R10, REG_R11,
                                   REG_R12, REG_R13, REG_R14, REG_R15};
    greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
    const uint8_t *code = (const uint8_t *)registers[REG_RIP];
    uint8_t prefix = *code++, rex = *code >> 4 == 4 ? *code++ : 0;
    EXPECT(!memcmp(code, "\x0f\x38\xf8", 3), "signal %d at %p", signal_number, info->si_addr);
    EXPECT(prefix == (queue.is_dedicated ? 0x66 : 0xf2), "it is the other mode's instruction");
    uint8_t mode = code[3] >> 6, target = code[3] >> 3 & 7, base = code[3] & 7;
    code += 4;
    greg_t source = 0;
    if (base == 4) {
        int index = (*code >> 3 & 7) | (rex & 2) << 2;
        source = index == 4 ? 0 : registers[numbered[index]] << (*code >> 6);
        base = *code++ & 7;
    }
    int32_t shift = mode == 1 ? (int8_t)*code : 0;
    if (mode == 2)
        memcpy(&shift, code, sizeof(shift));
    source += registers[numbered[base | (rex & 1) << 3]] + shift;
    EXPECT((char *)registers[numbered[target | (rex & 4) << 1]] == portal && owner == getpid(),
           "it is not this process's portal");
    bool is_accepted = device_accept((const struct dsa_hw_desc *)source);
    if (!queue.is_dedicated)
        registers[REG_EFL] = (registers[REG_EFL] & ~ZERO_FLAG) | (is_accepted ? 0 : ZERO_FLAG);
    registers[REG_RIP] = (greg_t)(code + mode * mode);
}

void *mmap(void *address, size_t size, int protection, int flags, int file, off_t offset)
{
    if (file < 0 || file != queue_file)
        return REAL(mmap)(address, size, protection, flags, file, offset);
    EXPECT(size == 4096 && flags & MAP_SHARED && !offset, "it is not one portal");
    errno = EPERM;
    if (!has_trait("portal"))
        return MAP_FAILED;
    struct sigaction action = {.sa_sigaction = emulate, .sa_flags = SA_SIGINFO};
    sigaction(SIGSEGV, &action, NULL);
    sigaction(SIGILL, &action, NULL);
    return portal = REAL(mmap)(NULL, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
}
