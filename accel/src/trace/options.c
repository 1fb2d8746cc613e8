/* A step's NAME=VALUE words. */
#include <stdio.h>

#include "base/settings.h"
#include "trace.h"

#define DEFAULT_TIMEOUT_MS 5000
#define MAX_TIMEOUT_MS 3600000
#define MAX_SCHEMA_BYTES (16 << 20)

static bool read_option(struct options *options, const char *word, manxflow_error *error)
{
    const struct {
        const char *name, **text;
        size_t longest;
    } texts[] = {
        {"field", &options->field, MAX_LINE_BYTES},
        {"by", &options->by, MAX_LINE_BYTES},
        {"flag", &options->flag, MAX_LINE_BYTES},
        {"key", &options->key, MAX_NAME},
        {"to", &options->to, MAX_NAME},
        {"method", &options->method, MAX_NAME},
        {"schema", &options->schema, MAX_LINE_BYTES},
        {"type", &options->type_name, MAX_LINE_BYTES},
    };
    const char *value;
    for (size_t i = 0; i < COUNT(texts); i++)
        if ((value = value_of(word, texts[i].name)))
            return (*(*texts[i].text = value) && strlen(value) <= texts[i].longest) ||
                   refuse(error, MANXFLOW_INVALID, "%s needs 1 to %zu bytes", texts[i].name,
                          texts[i].longest);
    if ((value = value_of(word, "on")))
        return read_choice("on", value, BACKEND_NAMES, &options->on, error);
    if ((value = value_of(word, "kind")))
        return read_choice("kind", value, "crc32c, crc32", &options->is_ieee, error);
    if ((value = value_of(word, "window")))
        return read_choice("window", value, "32K, 4K", &options->is_narrow_window, error);
    if ((value = value_of(word, "level")))
        return read_count("level", value, 1, 19, &options->level, error);
    if ((value = value_of(word, "port")))
        return read_count("port", value, 1, UINT16_MAX, &options->port, error);
    return read_count("timeout-ms", value_of(word, "timeout-ms"), 1, MAX_TIMEOUT_MS,
                      &options->timeout_ms, error);
}

/* Loads a schema once for each draft. A relative path starts at the trace file's folder. */
static const struct schema *schema_at(struct draft *draft, const char *name, manxflow_error *error)
{
    const char *slash = draft->file && *name != '/' ? strrchr(draft->file, '/') : NULL;
    char *path;
    if (asprintf(&path, "%.*s%s", slash ? (int)(slash - draft->file) + 1 : 0,
                 slash ? draft->file : "", name) < 0) {
        no_memory(error);
        return NULL;
    }
    struct schema_file *file = draft->schemas;
    while (file && strcmp(file->path, path))
        file = file->next;
    if (file || !(file = calloc(1, sizeof(*file)))) {
        free(path);
        return file || no_memory(error) ? &file->schema : NULL;
    }
    *file = (struct schema_file){path, {.source.limit = MAX_SCHEMA_BYTES}, draft->schemas};
    draft->schemas = file;
    bool is_read = buffer_read_file(&file->schema.source, path, error) &&
                   (schema_read(&file->schema, error) || prefix_error(error, "%s", path));
    return is_read ? &file->schema : NULL;
}

static bool find_type(struct options *options, struct draft *draft, manxflow_error *error)
{
    if (!options->schema || !options->type_name)
        return options->schema == options->type_name ||
               refuse(error, MANXFLOW_INVALID, "schema= and type= go together");
    const struct schema *schema = schema_at(draft, options->schema, error);
    if (!schema)
        return false;
    const struct pb_type *type = options->type = schema_find(schema, span_of(options->type_name));
    return (type && !type->is_enum) ||
           refuse(error, MANXFLOW_INVALID, "%s has no message %s; the name includes its package",
                  options->schema, options->type_name);
}

bool options_read(struct step *step, const char *allowed, struct draft *draft,
                  manxflow_error *error)
{
    struct options *options = &step->options;
    size_t count = 0;
    while (step->words[count])
        count++;
    if (!(options->arguments = calloc(count, sizeof(*options->arguments))))
        return no_memory(error);
    options->key = DEFAULT_KEY;
    options->timeout_ms = DEFAULT_TIMEOUT_MS;
    uint32_t seen = 0;
    for (char **word = step->words + 1; *word; word++) {
        size_t size = strspn(*word, "abcdefghijklmnopqrstuvwxyz-_");
        if (!allowed || (*word)[size] != '=') {
            options->arguments[options->argument_count++] = *word;
            continue;
        }
        const char *name = strndupa(*word, min(size, 32));
        unsigned index;
        if (!*allowed)
            return refuse(error, MANXFLOW_INVALID, "it has no options");
        if (!read_choice("an option", name, allowed, &index, error) ||
            !read_option(options, *word, error))
            return false;
        if (seen & 1u << index)
            return refuse(error, MANXFLOW_INVALID, "%s= is given twice", name);
        seen |= 1u << index;
    }
    if (options->flag && !options->field)
        return refuse(error, MANXFLOW_INVALID, "flag= needs field=");
    return find_type(options, draft, error);
}
