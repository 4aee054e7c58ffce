typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef long long i64;

#define INLINE __device__ __forceinline__

// The 16-bit floats are carried as their bits, so that no header is needed.
#ifdef __CUDACC__
INLINE float from_float16(u16 bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

INLINE u16 to_float16(float value) {
    u16 bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}
#endif

INLINE float from_bfloat16(u16 bits) { return __int_as_float((int)((u32)bits << 16)); }

INLINE u16 to_bfloat16(float value) {
#if __CUDA_ARCH__ >= 800
    u16 bits;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
#else
    const u32 bits = (u32)__float_as_int(value);
    return value != value ? 0x7FC0 : (u16)((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16);
#endif
}

// A thread's consecutive elements, and the words that move them: 128 bits wherever they fill one.
template <typename T>
struct Pack {
    T lane[WIDTH];
};
template <int BYTES> struct Word { typedef uint4 type; };
template <> struct Word<8> { typedef u64 type; };
template <> struct Word<4> { typedef u32 type; };

// WHOLE promises that the pack is aligned and wholly inside the array.
template <bool WHOLE, typename T>
INLINE Pack<T> load(const T* array, i64 at, i64 count) {
    Pack<T> pack;
    if (WHOLE) {
        typedef typename Word<sizeof(Pack<T>)>::type W;
        W words[sizeof(Pack<T>) / sizeof(W)];
#pragma unroll
        for (int w = 0; w < (int)(sizeof(Pack<T>) / sizeof(W)); ++w)
            words[w] = ((const W*)(array + at))[w];
        memcpy(&pack, words, sizeof(pack));
    } else {
#pragma unroll
        for (int j = 0; j < WIDTH; ++j) pack.lane[j] = at + j < count ? array[at + j] : T(0);
    }
    return pack;
}

template <typename W>
INLINE void put(W* address, W word) { *address = word; }

#ifdef __CUDACC__
// Left to itself, the compiler may split this store up, to share code with the ragged one.
INLINE void put(uint4* address, uint4 word) {
    asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};"
                 :
                 : "l"(__cvta_generic_to_global(address)), "r"(word.x), "r"(word.y), "r"(word.z),
                   "r"(word.w)
                 : "memory");
}
#endif

template <bool WHOLE, typename T>
INLINE void store(T* array, i64 at, i64 count, const Pack<T>& pack) {
    if (WHOLE) {
        typedef typename Word<sizeof(Pack<T>)>::type W;
        W words[sizeof(Pack<T>) / sizeof(W)];
        memcpy(words, &pack, sizeof(pack));
#pragma unroll
        for (int w = 0; w < (int)(sizeof(Pack<T>) / sizeof(W)); ++w)
            put((W*)(array + at) + w, words[w]);
    } else {
#pragma unroll
        for (int j = 0; j < WIDTH; ++j)
            if (at + j < count) array[at + j] = pack.lane[j];
    }
}

// A broadcast operand's axes, innermost first. The pattern repeats past the last, so any position
// reads inside the array.
struct Axis {
    u64 size, stride;
};

template <int RANK>
INLINE u64 locate(const Axis (&axes)[RANK], u64 position) {
    u64 offset = 0;
#pragma unroll
    for (int a = 0; a < RANK; ++a) {
        offset += position % axes[a].size * axes[a].stride;
        position /= axes[a].size;
    }
    return offset;
}

template <typename T, int RANK>
INLINE Pack<T> gather(const T* array, const Axis (&axes)[RANK], u64 position) {
    Pack<T> pack;
    u64 column = position % axes[0].size, offset = locate(axes, position);
    if (column + WIDTH <= axes[0].size) {
        const u64 word_bytes = sizeof(typename Word<sizeof(Pack<T>)>::type);
        if (axes[0].stride == 1 && (u64)(array + offset) % word_bytes == 0)
            return load<true>(array, offset, 0);
#pragma unroll
        for (int j = 0; j < WIDTH; ++j) pack.lane[j] = array[offset + j * axes[0].stride];
        return pack;
    }
#pragma unroll
    for (int j = 0; j < WIDTH; ++j) {
        if (column == axes[0].size) {
            column = 0;
            offset = RANK == 1 ? 0 : locate(axes, position + j);
        }
        pack.lane[j] = array[offset];
        offset += axes[0].stride;
        ++column;
    }
    return pack;
}

// Philox4x32-10. The round keys are the same for every thread, so they come as arguments.
struct Draws {
    u32 offset, stream, keys[10][2];
};

INLINE Pack<int> draw(const Draws& draws, u64 position) {
    Pack<int> pack;
#pragma unroll
    for (int j = 0; j < WIDTH; j += 4) {
        const u64 block = (position + j) / 4;
        u32 word[4] = {(u32)block, (u32)(block >> 32), draws.offset, draws.stream};
#pragma unroll
        for (int round = 0; round < 10; ++round) {
            const u64 left = (u64)word[0] * 0xD2511F53u, right = (u64)word[2] * 0xCD9E8D57u;
            word[0] = (u32)(right >> 32) ^ word[1] ^ draws.keys[round][0];
            word[1] = (u32)right;
            word[2] = (u32)(left >> 32) ^ word[3] ^ draws.keys[round][1];
            word[3] = (u32)left;
        }
#pragma unroll
        for (int k = 0; k < 4; ++k) pack.lane[j + k] = (int)(word[k] >> 8);
    }
    return pack;
}
