format: 1
departures:
  - HiSparse on the unified layout is this plugin's, not AMD's. It is experimental, and needs SGLang 1.0.1.
env:
  SGLANG_HACK_FLASHMLA_BACKEND: unified_kv_triton  # both roles must have the same layout
roles:
  decode:
    flags:
      hisparse-config: {unified_kv: true}
