format: 1
env:
  SGLANG_USE_AITER: 1  # gives page size 64; ROCm SGLang images set it too
flags:
  trust-remote-code: true
  tp-size: 8
  kv-cache-dtype: fp8_e4m3
  dsa-prefill-backend: tilelang
  dsa-decode-backend: tilelang
  enable-hisparse: true
  disable-radix-cache: true
  watchdog-timeout: 1200
  model-loader-extra-config: {enable_multithread_load: true, num_threads: 8}
