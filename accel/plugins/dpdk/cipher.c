/* AES-GCM, on a cryptodev. */
#include <rte_cryptodev.h>

#include "dpdk.h"

/* Stored straight after each rte_crypto_op, in memory that the device can reach. */
struct extras {
    uint8_t nonce[16], tag[TAG_BYTES], additional[16];
};

#define EXTRAS_AT (sizeof(struct rte_crypto_op) + sizeof(struct rte_crypto_sym_op))
#define PLACE_OF(field) (EXTRAS_AT + offsetof(struct extras, field))

/* Making a session is slow, so each slot keeps its last. */
struct cipher_slot {
    struct rte_crypto_op *operation;
    void *session;
    enum kind kind;
    struct key key;
    bool is_finished;
};

static uint8_t number;
static size_t max_bytes;
static struct rte_mempool *session_pool;
static struct cipher_slot cipher_slots[SLOTS];

static bool make_operations(void)
{
    struct rte_mempool *pool =
        rte_crypto_op_pool_create("manxflow cipher", RTE_CRYPTO_OP_TYPE_SYMMETRIC, SLOTS, 0,
                                  sizeof(struct extras), SOCKET_ID_ANY);
    for (unsigned slot = 0; pool && slot < SLOTS; slot++)
        cipher_slots[slot].operation = rte_crypto_op_alloc(pool, RTE_CRYPTO_OP_TYPE_SYMMETRIC);
    return cipher_slots[SLOTS - 1].operation;
}

static const char *open_cipher(bool *is_hardware)
{
    struct rte_cryptodev_sym_capability_idx gcm = {RTE_CRYPTO_SYM_XFORM_AEAD,
                                                   .algo.aead = RTE_CRYPTO_AEAD_AES_GCM};
    for (number = 0; number < rte_cryptodev_count(); number++)
        if (rte_cryptodev_sym_capability_get(number, &gcm))
            break;
    if (number == rte_cryptodev_count())
        return NULL;
    session_pool = rte_cryptodev_sym_session_pool_create(
        "manxflow sessions", SLOTS, rte_cryptodev_sym_get_private_session_size(number), 0, 0,
        SOCKET_ID_ANY);
    struct rte_cryptodev_config setup = {SOCKET_ID_ANY, .nb_queue_pairs = 1};
    struct rte_cryptodev_qp_conf queue = {DESCRIPTORS, session_pool};
    if (!session_pool || rte_cryptodev_configure(number, &setup) ||
        rte_cryptodev_queue_pair_setup(number, 0, &queue, SOCKET_ID_ANY) ||
        rte_cryptodev_start(number) || !make_operations())
        return NULL;
    struct rte_cryptodev_info info;
    rte_cryptodev_info_get(number, &info);
    max_bytes =
        info.feature_flags & RTE_CRYPTODEV_FF_IN_PLACE_SGL ? MAX_CHAIN_BYTES : SEGMENT_BYTES;
    *is_hardware = info.feature_flags & RTE_CRYPTODEV_FF_HW_ACCELERATED;
    return rte_cryptodev_name_get(number);
}

static void forget_key(struct cipher_slot *cipher_slot)
{
    if (cipher_slot->session)
        rte_cryptodev_sym_session_free(number, cipher_slot->session);
    cipher_slot->session = NULL;
    explicit_bzero(&cipher_slot->key, sizeof(cipher_slot->key));
}

void cipher_forget_keys(void)
{
    for (unsigned slot = 0; slot < SLOTS; slot++)
        forget_key(&cipher_slots[slot]);
}

static bool set_key(struct cipher_slot *cipher_slot, enum kind kind, const struct key *key)
{
    if (cipher_slot->session && cipher_slot->kind == kind &&
        !memcmp(&cipher_slot->key, key, sizeof(*key)))
        return true;
    forget_key(cipher_slot);
    cipher_slot->kind = kind;
    cipher_slot->key = *key;
    struct rte_crypto_sym_xform transform = {
        .type = RTE_CRYPTO_SYM_XFORM_AEAD,
        .aead = {.op = kind == ENCRYPT ? RTE_CRYPTO_AEAD_OP_ENCRYPT : RTE_CRYPTO_AEAD_OP_DECRYPT,
                 .algo = RTE_CRYPTO_AEAD_AES_GCM,
                 .key = {cipher_slot->key.bytes, (uint16_t)key->size},
                 .iv = {PLACE_OF(nonce), NONCE_BYTES},
                 .digest_length = TAG_BYTES}};
    return (cipher_slot->session =
                rte_cryptodev_sym_session_create(number, &transform, session_pool));
}

static struct extras *extras_of(struct rte_crypto_op *operation)
{
    return rte_crypto_op_ctod_offset(operation, struct extras *, EXTRAS_AT);
}

static enum outcome start(unsigned slot, struct task *task)
{
    struct cipher_slot *cipher_slot = &cipher_slots[slot];
    bool is_encrypting = task->kinds[0] == ENCRYPT;
    size_t removed = is_encrypting ? 0 : NONCE_BYTES + TAG_BYTES, size = task->in.size - removed;
    task->produced = size + (is_encrypting ? NONCE_BYTES + TAG_BYTES : 0);
    if (task->in.size <= removed || size > max_bytes || task->produced > task->room)
        return DECLINED;
    if (!set_key(cipher_slot, task->kinds[0], &task->keys[0]))
        return BROKEN;
    struct rte_crypto_op *operation = cipher_slot->operation;
    struct extras *extras = memset(extras_of(operation), 0, sizeof(*extras));
    const uint8_t *text = task->in.data + (is_encrypting ? 0 : NONCE_BYTES);
    memcpy(extras->nonce, is_encrypting ? task->nonce : task->in.data, NONCE_BYTES);
    if (!is_encrypting)
        memcpy(extras->tag, text + size, TAG_BYTES);
    operation->status = RTE_CRYPTO_OP_STATUS_NOT_PROCESSED;
    *operation->sym = (struct rte_crypto_sym_op){
        .m_src = chain_new((struct span){text, size}, size),
        .aead = {.data.length = (uint32_t)size,
                 .digest = {extras->tag, rte_crypto_op_ctophys_offset(operation, PLACE_OF(tag))},
                 .aad = {extras->additional,
                         rte_crypto_op_ctophys_offset(operation, PLACE_OF(additional))}}};
    rte_crypto_op_attach_sym_session(operation, cipher_slot->session);
    if (operation->sym->m_src && rte_cryptodev_enqueue_burst(number, 0, &operation, 1))
        return UNDER_WAY;
    chain_free(operation->sym->m_src);
    return FULL;
}

static enum outcome poll_slot(unsigned slot, struct task *task)
{
    for (struct rte_crypto_op *done; rte_cryptodev_dequeue_burst(number, 0, &done, 1);)
        for (unsigned each = 0; each < SLOTS; each++)
            cipher_slots[each].is_finished |= cipher_slots[each].operation == done;
    if (!cipher_slots[slot].is_finished)
        return UNDER_WAY;
    cipher_slots[slot].is_finished = false;
    struct rte_crypto_op *operation = cipher_slots[slot].operation;
    size_t size = operation->sym->aead.data.length;
    bool is_done = operation->status == RTE_CRYPTO_OP_STATUS_SUCCESS;
    bool is_encrypting = task->kinds[0] == ENCRYPT;
    if (is_done)
        chain_read(operation->sym->m_src, task->out + (is_encrypting ? NONCE_BYTES : 0), size);
    if (is_done && is_encrypting) {
        memcpy(task->out, task->nonce, NONCE_BYTES);
        memcpy(task->out + NONCE_BYTES + size, extras_of(operation)->tag, TAG_BYTES);
    }
    chain_free(operation->sym->m_src);
    return is_done                                                 ? DONE
           : operation->status == RTE_CRYPTO_OP_STATUS_AUTH_FAILED ? DECLINED
                                                                   : BROKEN;
}

const struct dpdk_engine dpdk_cipher = {1u << ENCRYPT | 1u << DECRYPT, open_cipher, start,
                                        poll_slot};
