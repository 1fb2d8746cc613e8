// pipeline SECONDS BYTES flow|isal|zlib [SETTING...]
//
// Prints how many messages a second, and how many for a second of CPU time, are received over
// loopback TCP, decrypted, inflated and parsed:
// by a trace, or by blocking calls on OpenSSL and simdjson with ISA-L or zlib. Those calls keep
// their contexts, read in large batches and work in place. A thread sends as fast as it can.
#include <arpa/inet.h>
#include <chrono>
#include <cstring>
#include <isa-l/igzip_lib.h>
#include <openssl/evp.h>
#include <random>
#include <simdjson.h>
#include <string>
#include <thread>
#include <unistd.h>
#include <vector>
#include <zlib.h>

#include "manxflow.h"

static const uint8_t KEY[32] = {1};
static const size_t NONCE = 12, TAG = 16, HEAD = 4, STREAM_BYTES = 1 << 20, READ_BYTES = 256 << 10;

static void expect(bool truth, const char *what)
{
    if (!truth) {
        fprintf(stderr, "pipeline: %s\n", what);
        _exit(1);
    }
}

static std::string document(size_t size, size_t id, std::minstd_rand &random)
{
    static const char *const words[] = {
        "order", "shipped",   "the", "of",      "customer", "north", "a",    "payment",
        "late",  "warehouse", "to",  "express", "returned", "and",   "item", "gift"};
    std::string text = "{\"id\":" + std::to_string(id) + ",\"posts\":[";
    while (text.size() + 200 < size) {
        text += "{\"user\":" + std::to_string(random() % 100000) + ",\"score\":0." +
                std::to_string(random() % 1000) + ",\"seen\":" + (random() % 2 ? "true" : "false") +
                ",\"text\":\"";
        for (size_t left = 4 + random() % 10; left--;)
            text += std::string(words[random() % std::size(words)]) + " ";
        text += std::to_string(random()) + "\"},";
    }
    text.back() = ']';
    return text + std::string(size - text.size() - 1, ' ') + "}";
}

static const manxflow_trace *define(manxflow *flow, const char *name,
                                    std::vector<std::vector<const char *>> lines)
{
    std::vector<const char *const *> steps;
    for (auto &words : lines) {
        words.push_back(nullptr);
        steps.push_back(words.data());
    }
    steps.push_back(nullptr);
    return manxflow_define(flow, name, steps.data(), nullptr);
}

// Compressed by zlib, as another service would have.
static std::string make_stream(manxflow *flow, size_t size, size_t &count)
{
    std::minstd_rand random;
    std::string stream;
    for (count = 0; stream.size() < STREAM_BYTES; count++) {
        std::string text = document(size, count, random), packed(compressBound(size), 0);
        uLongf packed_size = packed.size();
        compress(reinterpret_cast<Bytef *>(packed.data()), &packed_size,
                 reinterpret_cast<Bytef *>(text.data()), size);
        manxflow_request request = {};
        // Without zlib's header and checksum.
        request.data = packed.data() + 2;
        request.size = packed_size - 6;
        manxflow_result *sealed =
            manxflow_run(flow, manxflow_find(flow, "encrypt", nullptr), &request, nullptr);
        uint32_t head = htonl(sealed->size);
        stream.append(reinterpret_cast<char *>(&head), HEAD)
            .append(static_cast<const char *>(sealed->data), sealed->size);
        manxflow_release(sealed);
    }
    return stream;
}

static int start_sender(const std::string &stream)
{
    sockaddr_in place = {AF_INET, 0, {htonl(INADDR_LOOPBACK)}, {}};
    auto address = reinterpret_cast<sockaddr *>(&place);
    socklen_t size = sizeof(place);
    int listener = socket(AF_INET, SOCK_STREAM, 0), sender = socket(AF_INET, SOCK_STREAM, 0);
    expect(!bind(listener, address, size) && !listen(listener, 1) &&
               !getsockname(listener, address, &size) && !connect(sender, address, size),
           "cannot connect over loopback");
    std::thread([&stream, sender] {
        while (send(sender, stream.data(), stream.size(), MSG_NOSIGNAL) > 0)
            continue;
    }).detach();
    return accept(listener, nullptr, nullptr);
}

class by_hand
{
  public:
    by_hand(int socket, size_t size, bool is_zlib)
        : socket(socket), is_zlib(is_zlib), in(READ_BYTES + size),
          text(size + simdjson::SIMDJSON_PADDING)
    {
        EVP_DecryptInit_ex(cipher, EVP_aes_256_gcm(), nullptr, KEY, nullptr);
        inflateInit2(&zlib, -MAX_WBITS);
    }

    int64_t next_id()
    {
        uint32_t head;
        memcpy(&head, take(HEAD), HEAD);
        uint8_t *frame = take(ntohl(head)), *packed = frame + NONCE;
        int size = ntohl(head) - NONCE - TAG, done;
        expect(EVP_DecryptInit_ex(cipher, nullptr, nullptr, nullptr, frame) &&
                   EVP_DecryptUpdate(cipher, packed, &done, packed, size) &&
                   EVP_CIPHER_CTX_ctrl(cipher, EVP_CTRL_AEAD_SET_TAG, TAG, packed + size) &&
                   EVP_DecryptFinal_ex(cipher, packed, &done),
               "cannot decrypt");
        size_t plain = is_zlib ? with_zlib(packed, size) : with_isal(packed, size);
        return parser.parse(text.data(), plain, false)["id"].get_int64();
    }

  private:
    uint8_t *take(size_t size)
    {
        if (end - start < size) {
            memmove(in.data(), &in[start], end -= start);
            for (start = 0; end < size;) {
                ssize_t received = recv(socket, &in[end], in.size() - end, 0);
                expect(received > 0, "cannot receive");
                end += received;
            }
        }
        return &in[(start += size) - size];
    }

    size_t with_zlib(uint8_t *packed, size_t size)
    {
        inflateReset(&zlib);
        zlib.next_in = packed, zlib.avail_in = size;
        zlib.next_out = text.data(), zlib.avail_out = text.size();
        expect(inflate(&zlib, Z_FINISH) == Z_STREAM_END, "cannot inflate");
        return zlib.total_out;
    }

    size_t with_isal(uint8_t *packed, size_t size)
    {
        isal_inflate_init(&isal);
        isal.next_in = packed, isal.avail_in = size;
        isal.next_out = text.data(), isal.avail_out = text.size();
        expect(isal_inflate_stateless(&isal) == ISAL_DECOMP_OK, "cannot inflate");
        return isal.total_out;
    }

    int socket;
    bool is_zlib;
    std::vector<uint8_t> in, text;
    size_t start = 0, end = 0;
    EVP_CIPHER_CTX *cipher = EVP_CIPHER_CTX_new();
    z_stream zlib = {};
    inflate_state isal = {};
    simdjson::dom::parser parser;
};

template <typename Next> static void measure(double seconds, size_t messages, Next next_id)
{
    using clock = std::chrono::steady_clock;
    auto pass = [&] {
        for (size_t i = 0; i < messages; i++)
            expect(static_cast<size_t>(next_id()) < messages, "a message has the wrong id");
    };
    pass();
    size_t count = 0;
    auto start = clock::now();
    clock_t start_cpu = ::clock();
    std::chrono::duration<double> spent{};
    for (; spent.count() < seconds; spent = clock::now() - start, count += messages)
        pass();
    printf("%.0f %.0f\n", count / spent.count(),
           count / (double(::clock() - start_cpu) / CLOCKS_PER_SEC));
    fflush(stdout);
    _exit(0);
}

int main(int count, const char **arguments)
{
    expect(count >= 4, "see the top of its source");
    double seconds = atof(arguments[1]);
    size_t size = atoi(arguments[2]), messages;
    manxflow_error error;
    manxflow *flow = manxflow_open(arguments + 4, &error);
    expect(flow && !manxflow_set_key(flow, 0, nullptr, KEY, sizeof(KEY), &error), error.text);
    std::string stream = make_stream(flow, size, messages), way = arguments[3];
    int socket = start_sender(stream);
    if (way != "flow") {
        by_hand reader(socket, size, way == "zlib");
        measure(seconds, messages, [&] { return reader.next_id(); });
    }
    auto trace =
        define(flow, "receiving", {{"receive"}, {"decrypt"}, {"inflate"}, {"parse", "json"}});
    expect(!manxflow_serve(flow, socket, MANXFLOW_LENGTH, trace, 0, &error), error.text);
    measure(seconds, messages, [&] {
        manxflow_result *result = manxflow_wait(flow, 0, -1);
        manxflow_value id = manxflow_get(result, "id");
        expect(id.kind == MANXFLOW_INT, result->error);
        manxflow_release(result);
        return id.integer;
    });
}
