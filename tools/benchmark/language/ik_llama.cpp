// What ik_llama.py needs of ik_llama.cpp, with plain arguments: its own interface passes large structs that change often.
#include <cstdio>
#include <string>
#include <unordered_map>
#include <vector>

#include "llama.h"

static void start() {
    llama_log_set([](ggml_log_level level, const char *text, void *) {
        if (level == GGML_LOG_LEVEL_ERROR) std::fputs(text, stderr);
    }, nullptr);
    llama_backend_init();
}

// Every linear gets `type`, and the embedding and the head get Q8_0. Each named tensor has an importance for each column.
extern "C" int quantise(const char *source, const char *result, const char *type, int count, const char **names,
                        const float **importances, const int *sizes) {
    const std::unordered_map<std::string, llama_ftype> types = {
        {"Q4_0", LLAMA_FTYPE_MOSTLY_Q4_0},
        {"IQ4_NL", LLAMA_FTYPE_MOSTLY_IQ4_NL},
        {"Q6_0", LLAMA_FTYPE_MOSTLY_Q6_0},
        {"Q8_0", LLAMA_FTYPE_MOSTLY_Q8_0},
    };
    std::unordered_map<std::string, std::vector<float>> matrix;
    for (int i = 0; i < count; ++i) matrix[names[i]].assign(importances[i], importances[i] + sizes[i]);
    start();
    auto settings = llama_model_quantize_default_params();
    settings.ftype = types.at(type);
    settings.pure = true;
    settings.output_tensor_type = settings.token_embedding_type = GGML_TYPE_Q8_0;
    settings.imatrix = &matrix;
    return llama_model_quantize(source, result, &settings);
}

extern "C" llama_context *open_model(const char *path, int threads, int context, bool repack) {
    start();
    auto loading = llama_model_default_params();
    loading.repack_tensors = repack;
    loading.use_mmap = !repack;
    auto *model = llama_model_load_from_file(path, loading);
    auto settings = llama_context_default_params();
    settings.n_ctx = settings.n_batch = context;
    settings.n_threads = settings.n_threads_batch = threads;
    return model ? llama_init_from_model(model, settings) : nullptr;
}

// The logits of the last token, or of all. Position 0 starts a new text.
extern "C" float *run(llama_context *context, llama_token *tokens, int count, int position, bool all) {
    if (position == 0) llama_kv_cache_clear(context);
    auto batch = llama_batch_get_one(tokens, count, position, 0);
    std::vector<int8_t> wanted(count, all);
    wanted.back() = true;
    batch.logits = wanted.data();
    return llama_decode(context, batch) ? nullptr : llama_get_logits(context);
}
