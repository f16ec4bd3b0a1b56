// Runs llama.cpp's samplers on the few tokens that they could pick. See shortlists.py.

#include <float.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stddef.h>
#include <string.h>

enum { BLOCK = 32, AHEAD = 1024, CACHE_LINE = 16 };  // in logits

typedef struct { int32_t id; float logit, p; } Candidate;
typedef struct { Candidate *data; size_t size; int64_t selected; bool sorted; } Candidates;

typedef struct {
    void *chain;
    int64_t best;
    double margin;
    const float *logits;
    const Candidate *aside;
    int64_t aside_count;
} Job;

// Puts a logit in the place of a heap's least.
static void sift(float *heap, int64_t size, float logit) {
    int64_t at = 0;
    for (int64_t child = 1; child < size; at = child, child = 2 * at + 1) {
        child += child + 1 < size && heap[child + 1] < heap[child];
        if (heap[child] >= logit) break;
        heap[at] = heap[child];
    }
    heap[at] = logit;
}

// In the order of their ids. The bar only rises, so nearly every block is passed over whole.
static size_t shortlist(const Job *job, int64_t width, float *heap, Candidate *found) {
    const float *logits = job->logits;
    const int64_t best = job->best < width ? job->best : width;
    float bar = -FLT_MAX, highest = -FLT_MAX;
    size_t count = 0, kept = 0;
    for (int64_t i = 0; i < best; i++) heap[i] = bar;
    for (int64_t start = 0; start < width; start += BLOCK) {
        if (start + BLOCK <= width) {
            int reaching = 0;
            for (int i = 0; i < BLOCK; i += CACHE_LINE) __builtin_prefetch(logits + start + AHEAD + i);
            for (int i = 0; i < BLOCK; i++) reaching |= -(logits[start + i] >= bar);
            if (!reaching) continue;
        }
        for (int64_t id = start; id < start + BLOCK && id < width; id++) {
            const float logit = logits[id];
            if (!(logit >= bar)) continue;
            found[count++] = (Candidate){(int32_t)id, logit, 0};
            if (logit > heap[0]) sift(heap, best, logit);
            if (logit > highest) highest = logit;
            bar = heap[0] < highest - job->margin ? heap[0] : highest - job->margin;
        }
    }
    for (size_t i = 0; i < count; i++) {
        if (found[i].logit >= bar) found[kept++] = found[i];
    }
    return kept;
}

// Several threads may run it at once. A job that finds no finite logit leaves its token alone.
void draw(
    const Job *jobs, int64_t count, _Atomic int64_t *taken, int32_t *tokens, int64_t width,
    Candidate *scratch,  // three times the width
    void (*apply)(void *, Candidates *), void (*accept)(void *, int32_t)
) {
    for (int64_t n; (n = atomic_fetch_add(taken, 1)) < count;) {
        const Job *job = jobs + n;
        const size_t size = shortlist(job, width, (float *)(scratch + 2 * width), scratch);
        if (!size) continue;
        if (job->aside_count) memcpy(scratch + size, job->aside, job->aside_count * sizeof *scratch);
        Candidates left = {scratch, size + job->aside_count, -1, false};
        apply(job->chain, &left);
        accept(job->chain, tokens[n] = left.data[left.selected].id);
    }
}
