/* Preloaded, this has MKL use its fast kernels on AMD's CPUs too. The peers compute with MKL. */
int mkl_serv_intel_cpu_true(void) { return 1; }
int mkl_serv_intel_cpu(void) { return 1; }
