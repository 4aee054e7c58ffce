// Preloaded into a process, this makes CPUID report a CPU with nothing newer than AVX2.
// Linux turns each CPUID into a SIGSEGV, and the handler answers in its place.
#define _GNU_SOURCE
#include <asm/prctl.h>
#include <cpuid.h>
#include <dlfcn.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

static long allow_cpuid(int is_allowed) {
    return syscall(SYS_arch_prctl, ARCH_SET_CPUID, is_allowed);
}

static void answer(int number, siginfo_t* cause, void* context) {
    greg_t* registers = ((ucontext_t*)context)->uc_mcontext.gregs;
    const unsigned char* instruction = (const unsigned char*)registers[REG_RIP];
    if (cause->si_code != SI_KERNEL || instruction[0] != 0x0F || instruction[1] != 0xA2) {
        signal(number, SIG_DFL);  // a real fault, which now happens again
        return;
    }
    unsigned leaf = registers[REG_RAX], subleaf = registers[REG_RCX], a, b, c, d;
    allow_cpuid(1);
    __cpuid_count(leaf, subleaf, a, b, c, d);
    allow_cpuid(0);
    if (leaf == 7 && subleaf == 0) {
        b &= ~0xDC230000u;  // AVX-512 F, DQ, IFMA, PF, ER, CD, BW and VL
        c &= ~0x00005842u;  // AVX-512 VBMI, VBMI2, VNNI, BITALG and VPOPCNTDQ
        d &= ~0x03C0010Cu;  // AVX-512 4VNNIW, 4FMAPS, VP2INTERSECT and FP16, and AMX
    } else if (leaf == 7 && subleaf == 1) {
        a = d = 0;  // AVX-VNNI, AVX-512 BF16, AVX10 and others
    }
    registers[REG_RAX] = a, registers[REG_RBX] = b, registers[REG_RCX] = c, registers[REG_RDX] = d;
    registers[REG_RIP] += 2;
}

// Paddle puts in a handler of its own, which would take the next CPUID for a crash.
int sigaction(int number, const struct sigaction* action, struct sigaction* old) {
    __typeof__(sigaction)* real = dlsym(RTLD_NEXT, "sigaction");
    int is_refused = number == SIGSEGV && action && action->sa_sigaction != answer;
    return real(number, is_refused ? NULL : action, old);
}

__attribute__((constructor)) static void begin(void) {
    struct sigaction action = {.sa_sigaction = answer, .sa_flags = SA_SIGINFO};
    if (sigaction(SIGSEGV, &action, NULL) || allow_cpuid(0)) {
        perror("cannot hide AVX-512: this machine has no CPUID faulting");
        exit(1);
    }
}
