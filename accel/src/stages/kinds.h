/* The stages that something other than the CPU may do. */
#pragma once

enum kind {
    CPU_ONLY,
    COPY,
    CRC,       /* Appends a CRC-32C, little-endian. */
    CHECK_CRC, /* Checks and removes it. */
    DEFLATE,
    INFLATE,
    ZSTD,
    UNZSTD,
    ENCRYPT, /* AES-GCM: the nonce, the ciphertext and the tag. */
    DECRYPT,
    GZIP,
    GUNZIP,
    KINDS,
};

#define CRC_BYTES 4
