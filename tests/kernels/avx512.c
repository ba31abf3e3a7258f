// Lends this processor AVX-512. At an instruction that it lacks, the registers move to a Bochs
// processor, which runs on this process's own memory until the code leaves its shared library.
// That is a call or a return, where the ABI keeps nothing alive in the registers AVX-512 adds.
// An instruction of AMX goes to amx.c, from either processor.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <setjmp.h>
#include <signal.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

// The library of bochscpu comes without a header.
void cpu_loop(uint32_t cpu);
void cpu_set_cr3(uint32_t cpu, uint64_t value);
void cpu_set_eflags(uint32_t cpu, uint32_t value);
void cpu_set_mxcsr(uint32_t cpu, uint32_t value);
void cpu_set_pc(uint32_t cpu, uint64_t value);
void cpu_set_reg64(uint32_t cpu, uint32_t index, uint64_t value);
void cpu_set_zmm(uint32_t cpu, uint32_t index, const uint64_t *value);
uint32_t cpu_get_mxcsr(uint32_t cpu);
uint64_t cpu_get_pc(uint32_t cpu);
uint64_t cpu_get_reg64(uint32_t cpu, uint32_t index);
void cpu_get_zmm(uint32_t cpu, uint32_t index, uint64_t *value);

int run_amx(const uint8_t *code, const uint64_t registers[16]);

#if !__GLIBC_PREREQ(2, 38)  // The wheel needs these two, whatever its tag says.
unsigned long long __isoc23_strtoull(const char *text, char **end, int base) { return strtoull(text, end, base); }

int __isoc23_sscanf(const char *text, const char *format, ...) {
    va_list rest;
    va_start(rest, format);
    const int count = vsscanf(text, format, rest);
    va_end(rest);
    return count;
}
#endif

enum { PAGE = 4096, GIGABYTE = 1 << 30, VIRTUAL_GIGABYTES = 1 << 17, PHYSICAL_GIGABYTES = 1 << 10 };
enum { LOWER_TABLES = PAGE, TOP_TABLE = LOWER_TABLES + 8 * VIRTUAL_GIGABYTES };
enum { PRESENT_WRITABLE_DIRTY = 0x63, GIGABYTE_PAGE = 0x80 };
enum { XSAVE_IN_USE = 512, YMM_IN_USE = 4, XSAVE_YMM = 576 };

// In the order of their encoding.
static const int REGISTERS[16] = {REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP, REG_RSI, REG_RDI,
                                  REG_R8,  REG_R9,  REG_R10, REG_R11, REG_R12, REG_R13, REG_R14, REG_R15};

static struct dl_find_object library;
static jmp_buf left;
enum { RETURNED = 1, RESUMING };
static uint64_t current;  // The instruction's address. An exception finds the counter past it.

// Physical addresses have too few bits to equal ours, so each gigabyte of ours gets a physical one
// at its first use. The first holds the page tables, whose entries are made up as they are read.
static uint64_t bases[PHYSICAL_GIGABYTES], used = 1;

static uint64_t table_entry(uint64_t at) {
    if (at >= TOP_TABLE) return LOWER_TABLES + (at - TOP_TABLE) / 8 * PAGE;
    const uint64_t base = (at - LOWER_TABLES) / 8 * GIGABYTE;
    uint64_t i = 1;
    while (i < used && bases[i] != base) i++;
    if (i == PHYSICAL_GIGABYTES) abort();
    if (i == used) bases[used++] = base;
    return i * GIGABYTE | GIGABYTE_PAGE;
}

// Bochs calls the mem_ and bx_instr_ functions. These replace bochscpu's, being found first.
void *mem_guest_to_host(uint32_t cpu, uint64_t at) { return (void *)(bases[at / GIGABYTE] + at % GIGABYTE); }

void mem_read_phy(uint32_t cpu, uint64_t at, uint32_t size, void *to) {
    if (at < GIGABYTE) *(uint64_t *)to = table_entry(at) | PRESENT_WRITABLE_DIRTY;
    else memcpy(to, mem_guest_to_host(cpu, at), size);
}

void mem_write_phy(uint32_t cpu, uint64_t at, uint32_t size, const void *from) {
    memcpy(mem_guest_to_host(cpu, at), from, size);
}

// bochscpu always asks for a Cannon Lake, which lacks VNNI. The names are C++'s.
void *ice_lake(void *cpu) __asm__("_Z29create_corei7_icelake_u_cpuidP8BX_CPU_C");
void *cannon_lake(void *cpu) __asm__("_Z23create_corei3_cnl_cpuidP8BX_CPU_C");
void *cannon_lake(void *cpu) { return ice_lake(cpu); }

// The hooks of bochscpu would stop a processor that it had not started itself.
#define IGNORE(hook) void bx_instr_##hook(void) {}
IGNORE(opcode) IGNORE(after_execution) IGNORE(repeat_iteration)
IGNORE(lin_access) IGNORE(phy_access) IGNORE(prefetch_hint)
IGNORE(cnear_branch_taken) IGNORE(cnear_branch_not_taken)

void bx_instr_ucnear_branch(uint32_t cpu, uint32_t kind, char *from, char *to) {
    if (to < (char *)library.dlfo_map_start || to >= (char *)library.dlfo_map_end) longjmp(left, RETURNED);
}

void bx_instr_before_execution(uint32_t cpu, void *instruction) { current = cpu_get_pc(cpu); }

void bx_instr_exception(uint32_t cpu, uint32_t vector, uint32_t error) {
    uint64_t registers[16];
    for (int i = 0; i < 16; i++) registers[i] = cpu_get_reg64(cpu, i);
    const int length = run_amx((const uint8_t *)current, registers);
    if (length) {
        cpu_set_pc(cpu, current + length);
        longjmp(left, RESUMING);
    }
    fprintf(stderr, "The emulated processor raised exception %u at offset %#lx\n", vector,
            current - (uint64_t)library.dlfo_map_start);
    abort();
}

static void emulate(int signal, siginfo_t *info, void *context) {
    mcontext_t *real = &((ucontext_t *)context)->uc_mcontext;
    const char *xsave = (char *)real->fpregs;
    uint64_t registers[16];
    for (int i = 0; i < 16; i++) registers[i] = real->gregs[REGISTERS[i]];
    const int length = run_amx(info->si_addr, registers);
    real->gregs[REG_RIP] += length;
    if (length) return;

    if (_dl_find_object(info->si_addr, &library)) abort();
    for (int i = 0; i < 16; i++) {
        uint64_t zmm[8] = {0};
        memcpy(zmm, &real->fpregs->_xmm[i], 16);
        if (xsave[XSAVE_IN_USE] & YMM_IN_USE) memcpy(zmm + 2, xsave + XSAVE_YMM + 16 * i, 16);
        cpu_set_zmm(0, i, zmm);
        cpu_set_reg64(0, i, registers[i]);
    }
    cpu_set_eflags(0, real->gregs[REG_EFL]);
    cpu_set_mxcsr(0, real->fpregs->mxcsr);
    cpu_set_pc(0, real->gregs[REG_RIP]);

    if (setjmp(left) != RETURNED)
        for (;;) cpu_loop(0);

    for (int i = 0; i < 16; i++) {
        uint64_t zmm[8];
        cpu_get_zmm(0, i, zmm);
        memcpy(&real->fpregs->_xmm[i], zmm, 16);
        real->gregs[REGISTERS[i]] = cpu_get_reg64(0, i);
    }
    real->fpregs->mxcsr = cpu_get_mxcsr(0);
    real->gregs[REG_RIP] = cpu_get_pc(0);
}

// Serves the calling thread only.
void lend_avx512(void) {
    cpu_set_cr3(0, TOP_TABLE);
    static char stack[1 << 20];  // The emulated code goes on using the thread's own.
    sigaltstack(&(stack_t){.ss_sp = stack, .ss_size = sizeof stack}, NULL);
    sigaction(SIGILL, &(struct sigaction){.sa_sigaction = emulate, .sa_flags = SA_SIGINFO | SA_ONSTACK}, NULL);
}
