/* AES-GCM, on OpenSSL. */
#include <openssl/err.h>
#include <openssl/evp.h>

#include "base/process.h"
#include "stage.h"

/* Setting a key costs more than a small message does, so the last one stays set. */
struct cipher {
    EVP_CIPHER_CTX *context;
    uint64_t generation;
    char key_name[MAX_NAME + 1];
};

void cipher_clear(struct scratch *scratch)
{
    if (scratch->cipher)
        EVP_CIPHER_CTX_free(scratch->cipher->context);
    free(scratch->cipher);
}

static bool openssl_failed(struct work *work)
{
    const char *reason = ERR_reason_error_string(ERR_get_error());
    ERR_clear_error();
    return refuse(work->error, MANXFLOW_SYSTEM, "OpenSSL refused: %s", reason ?: "no reason given");
}

static bool set_key(struct work *work, struct cipher *cipher)
{
    uint64_t generation = work->keys->generation;
    if (generation && cipher->generation == generation &&
        !strcmp(cipher->key_name, work->options->key))
        return true;
    struct key key;
    if (!keyring_get(work->keys, work->tenant, work->options->key, &key, work->error))
        return false;
    const EVP_CIPHER *type = key.size == 16 ? EVP_aes_128_gcm() : EVP_aes_256_gcm();
    bool is_set = (cipher->context || (cipher->context = EVP_CIPHER_CTX_new())) &&
                  EVP_CipherInit_ex(cipher->context, type, NULL, key.bytes, NULL, 1);
    explicit_bzero(&key, sizeof(key));
    cipher->generation = is_set ? generation : 0;
    strcpy(cipher->key_name, work->options->key);
    return is_set || openssl_failed(work);
}

/* Encrypts or decrypts, and returns the context for the caller to get or check the tag. */
static EVP_CIPHER_CTX *transform(struct work *work, bool is_encrypting, const uint8_t *nonce,
                                 struct span in, uint8_t *out)
{
    struct cipher **cipher = &work->scratch->cipher;
    if (!*cipher && !(*cipher = calloc(1, sizeof(**cipher)))) {
        no_memory(work->error);
        return NULL;
    }
    if (!set_key(work, *cipher))
        return NULL;
    EVP_CIPHER_CTX *context = (*cipher)->context;
    int size;
    if (EVP_CipherInit_ex(context, NULL, NULL, NULL, nonce, is_encrypting) &&
        (!in.size || EVP_CipherUpdate(context, out, &size, in.data, (int)in.size)))
        return context;
    openssl_failed(work);
    return NULL;
}

bool run_encrypt(struct work *work)
{
    uint8_t *out = buffer_extend(work->out, NONCE_BYTES + work->in.size + TAG_BYTES);
    if (!out)
        return buffer_check(work->out, work->error);
    process_next_nonce(out);
    uint8_t *tag = out + NONCE_BYTES + work->in.size;
    EVP_CIPHER_CTX *context = transform(work, true, out, work->in, out + NONCE_BYTES);
    int size;
    return context && ((EVP_CipherFinal_ex(context, tag, &size) &&
                        EVP_CIPHER_CTX_ctrl(context, EVP_CTRL_AEAD_GET_TAG, TAG_BYTES, tag)) ||
                       openssl_failed(work));
}

bool run_decrypt(struct work *work)
{
    if (work->in.size < NONCE_BYTES + TAG_BYTES)
        return refuse(work->error, MANXFLOW_CORRUPT, "%zu bytes cannot hold a nonce and a tag",
                      work->in.size);
    struct span text = {work->in.data + NONCE_BYTES, work->in.size - NONCE_BYTES - TAG_BYTES};
    uint8_t *out = buffer_extend(work->out, text.size);
    if (!out)
        return buffer_check(work->out, work->error);
    EVP_CIPHER_CTX *context = transform(work, false, work->in.data, text, out);
    if (!context)
        return false;
    int size;
    void *tag = (void *)(text.data + text.size);
    if (EVP_CIPHER_CTX_ctrl(context, EVP_CTRL_AEAD_SET_TAG, TAG_BYTES, tag) &&
        EVP_CipherFinal_ex(context, out + text.size, &size))
        return true;
    explicit_bzero(out, text.size);
    return refuse(work->error, MANXFLOW_CORRUPT,
                  "the tag does not match: the data is damaged or forged, or is for another key");
}
