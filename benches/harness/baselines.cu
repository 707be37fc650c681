// Baselines in the style of DGL's UnifiedTensor and of GraphBolt, written from descriptions of their
// algorithms. They are not those projects' code. baselines.py picks the word and the launch shape.
//
// A power of two of threads takes a row, one word each at a time. With `shifted`, they start early
// by the row's offset into its 128-byte line, so that a warp's loads follow the lines.
typedef unsigned long long u64;
typedef long long i64;

struct Job {
    u64 table;
    const i64* ids;
    const i64* positions;  // where each id stood before sorting; or null
    u64 out;
    i64 count;
    i64 words;  // in a row
    u64 lanes_log2;
    u64 shifted;
};

template <typename Word>
__device__ void copy_rows(const Job& job) {
    const i64 thread = (i64)blockIdx.x * blockDim.x + threadIdx.x;
    const i64 lanes = 1ll << job.lanes_log2;
    const i64 rows_at_once = (i64)gridDim.x * blockDim.x >> job.lanes_log2;
    for (i64 item = thread >> job.lanes_log2; item < job.count; item += rows_at_once) {
        const Word* row = (const Word*)job.table + job.ids[item] * job.words;
        Word* out = (Word*)job.out + (job.positions ? job.positions[item] : item) * job.words;
        const i64 early = job.shifted ? (u64)row % 128 / sizeof(Word) : 0;
#pragma unroll 1
        for (i64 word = (thread & (lanes - 1)) - early; word < job.words; word += lanes) {
            if (word >= 0) out[word] = row[word];
        }
    }
}

extern "C" __global__ void words_of_1(const Job job) { copy_rows<unsigned char>(job); }
extern "C" __global__ void words_of_2(const Job job) { copy_rows<unsigned short>(job); }
extern "C" __global__ void words_of_4(const Job job) { copy_rows<unsigned int>(job); }
extern "C" __global__ void words_of_8(const Job job) { copy_rows<uint2>(job); }
extern "C" __global__ void words_of_16(const Job job) { copy_rows<uint4>(job); }
