// Selects the best few tokens of each row of logits, and runs llama.cpp's samplers on only those.
// topk.py calls this, and explains why the result is the same as on the whole vocabulary.

#include <float.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stddef.h>
#include <string.h>

// These sizes are counted in logits.
enum {
    BLOCK = 32,  // A block is compared with the threshold by vector instructions, all at once.
    PREFETCH_DISTANCE = 1024,
    CACHE_LINE = 16,
};

// These two match llama.cpp's llama_token_data and llama_token_data_array.
typedef struct { int32_t id; float logit, p; } Candidate;
typedef struct { Candidate *data; size_t size; int64_t selected; bool sorted; } Candidates;

// One row to sample from. topk.py packs this struct.
typedef struct {
    void *chain;
    int64_t k;                   // The k highest logits are kept,
    double margin;               // and so is any logit within this margin of the highest.
    const float *logits;
    const Candidate *penalized;  // These tokens go to the chain whatever their logits are.
    int64_t penalized_count;
} Job;

// Replaces the smallest value of a min-heap with a larger logit.
static void replace_smallest(float *heap, int64_t size, float logit) {
    int64_t at = 0;
    for (int64_t child = 1; child < size; at = child, child = 2 * at + 1) {
        child += child + 1 < size && heap[child + 1] < heap[child];
        if (heap[child] >= logit) break;
        heap[at] = heap[child];
    }
    heap[at] = logit;
}

// Writes the tokens that a job keeps to `found`, in the order of their ids, and returns their count.
// The threshold only rises during the scan, so nearly every block is skipped whole.
static size_t select_candidates(const Job *job, int64_t vocab_size, float *heap, Candidate *found) {
    const float *logits = job->logits;
    const int64_t k = job->k < vocab_size ? job->k : vocab_size;
    float threshold = -FLT_MAX, highest = -FLT_MAX;
    size_t count = 0, kept = 0;
    for (int64_t i = 0; i < k; i++) heap[i] = threshold;
    for (int64_t start = 0; start < vocab_size; start += BLOCK) {
        if (start + BLOCK <= vocab_size) {
            int any_passes = 0;
            for (int i = 0; i < BLOCK; i += CACHE_LINE) {
                __builtin_prefetch(logits + start + PREFETCH_DISTANCE + i);
            }
            for (int i = 0; i < BLOCK; i++) any_passes |= -(logits[start + i] >= threshold);
            if (!any_passes) continue;
        }
        for (int64_t id = start; id < start + BLOCK && id < vocab_size; id++) {
            const float logit = logits[id];
            if (!(logit >= threshold)) continue;  // Written this way, the test skips NaN too.
            found[count++] = (Candidate){(int32_t)id, logit, 0};
            if (logit > heap[0]) replace_smallest(heap, k, logit);
            if (logit > highest) highest = logit;
            threshold = heap[0] < highest - job->margin ? heap[0] : highest - job->margin;
        }
    }
    // Drop the tokens that passed only an earlier, lower threshold.
    for (size_t i = 0; i < count; i++) {
        if (found[i].logit >= threshold) found[kept++] = found[i];
    }
    return kept;
}

// Samples a token for each job, into `tokens`. A job with no finite logit leaves its entry alone.
// Several threads may run this at once on the same jobs, and each claims jobs through `next_job`.
// A thread's `scratch` has room for three times the vocabulary: two for candidates, one for the heap.
void draw(
    const Job *jobs, int64_t count, _Atomic int64_t *next_job, int32_t *tokens, int64_t vocab_size,
    Candidate *scratch, void (*apply)(void *, Candidates *), void (*accept)(void *, int32_t)
) {
    float *heap = (float *)(scratch + 2 * vocab_size);
    for (int64_t n; (n = atomic_fetch_add(next_job, 1)) < count;) {
        const Job *job = jobs + n;
        const size_t size = select_candidates(job, vocab_size, heap, scratch);
        if (!size) continue;
        if (job->penalized_count) {
            memcpy(scratch + size, job->penalized, job->penalized_count * sizeof *scratch);
        }
        Candidates candidates = {scratch, size + job->penalized_count, -1, false};
        apply(job->chain, &candidates);
        tokens[n] = candidates.data[candidates.selected].id;
        accept(job->chain, tokens[n]);
    }
}
