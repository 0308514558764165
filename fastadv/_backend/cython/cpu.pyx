"""Detection of the instruction sets that this processor and its operating system support."""

cdef extern from *:
    """
    #if defined(__x86_64__) && defined(__GNUC__) && !defined(_MSC_VER)
    #define HAS_AVX2 (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
    #define HAS_AVX512 (HAS_AVX2 && __builtin_cpu_supports("avx512f"))
    #else
    #define HAS_AVX2 0
    #define HAS_AVX512 0
    #endif
    """
    bint HAS_AVX2
    bint HAS_AVX512


def get_instruction_sets():
    """Return the names of the kernel builds that this processor can run, slowest first."""
    names = ["portable"]
    if HAS_AVX2:
        names.append("avx2")
    if HAS_AVX512:
        names.append("avx512")
    return names
