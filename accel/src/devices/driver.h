/*
 * What a back end provides. Drivers that need a large library are built apart and loaded if they
 * are there, so a driver uses nothing of libmanxflow that is not in a header.
 */
#pragma once

#include <stdio.h>

#include "base/keys.h"
#include "base/settings.h"
#include "stages/kinds.h"

/* Raise this when any type that a driver sees changes its layout or meaning. */
#define DRIVER_VERSION 1
#define SLOTS 32
#define MAX_FUSED 8

enum outcome {
    DONE,
    UNDER_WAY,
    FULL,
    FAULTED,  /* It met a page that was not there. */
    DECLINED, /* It cannot do this data. The CPU can, or can say what is wrong with it. */
    BROKEN,
    OUTCOMES,
};

/* Consecutive stages for a device. Never GZIP or GUNZIP: the library does the gzip framing. */
struct task {
    unsigned count;
    enum kind kinds[MAX_FUSED];
    struct key keys[MAX_FUSED];
    uint8_t nonce[NONCE_BYTES]; /* A fresh one, for the first stage. */
    bool is_narrow_window;
    struct span in;
    uint8_t *out;
    size_t room;
    /* The driver's answer. `consumed` is for INFLATE, and is left as 0 if it is not known. */
    size_t produced, consumed;
};

struct device_info {
    unsigned kinds; /* A bit for each kind of stage that it can run. */
    bool is_hardware;
    char text[256]; /* What it opened, or why it could not. */
};

typedef void packet_callback(void *argument, struct span packet);

/* The library holds the device's lock during every call but `idle` and `receive`. */
struct driver {
    unsigned version;
    unsigned max_fused;
    void *(*open)(const struct settings *settings, struct device_info *info);
    /* Returns UNDER_WAY or a failure. Only `poll` returns DONE. */
    enum outcome (*start)(void *device, unsigned slot, struct task *task);
    enum outcome (*poll)(void *device, unsigned slot, struct task *task);
    /* Optional. Waits until a poll is worth making, for a short time at most. */
    void (*idle)(void *device);
    void (*close)(void *device);
    /* Optional. These two receive packets from a network port. */
    bool (*open_port)(void *device, uint16_t port, struct device_info *info);
    size_t (*receive)(void *device, uint16_t port, packet_callback *take, void *argument);
};

#define EXPLAIN(info, ...) snprintf((info)->text, sizeof((info)->text), __VA_ARGS__)

extern const struct driver dsa_driver, kernel_driver;
/* The symbol that a plugin must define. */
extern __attribute__((visibility("default"))) const struct driver manxflow_driver;
