format: 1
description: Qwen3.5 MXFP4 on two MI355X, with HiCache and no HiSparse
validated: By AMD on MI355X. The plugin changes nothing here.
departures:
  - Decode graphs go up to 128. AMD used twice the concurrency, up to 128.
  - It holds the cache, parallelism and scheduling settings of that run, and SGLang's defaults otherwise.
  - SGLang 0.5.15 stops on ROCm with "extra_buffer needs CUDA". There, add `-- --disable-overlap-schedule`.
env:
  SGLANG_USE_AITER: 1
  ROCM_QUICK_REDUCE_QUANTIZATION: INT4
flags:
  model-path: amd/Qwen3.5-397B-A17B-MXFP4
  trust-remote-code: true
  tp-size: 2
  enable-hierarchical-cache: true
  hicache-ratio: 1.5
  hicache-write-policy: write_through
  hicache-io-backend: kernel  # direct stalls decode on host copies
  hicache-mem-layout: page_first
  scheduler-recv-interval: 60
  cuda-graph-max-bs-decode: 128
