format: 1
extends: shared/deepseek-v4
departures:
  - top_k is Flash's own 512. AMD's 1024 had no effect.
roles:
  prefill:
    flags:
      hicache-ratio: 1.2
      mem-fraction-static: 0.78  # at 0.85 a late Triton load finds no memory
  decode:
    flags:
      max-total-tokens: 12300000  # as much as Pro holds, to bound the host pool
      hisparse-config: {top_k: 512}
